"""Training in 16 and 4 bits. Both trainers round, so each is measured by its distance from the float32 update."""

from importlib.util import find_spec

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from trl import DPOConfig, DPOTrainer

from tests.tiny import tiny_model, tiny_pairs, tiny_tokenizer
from tests.training.runs import SETTINGS, logged, lora, weights
from trl_klsts import PPPOConfig, PPPOTrainer


@pytest.fixture
def run(tmp_path, device):
    """Trains from one saved model, and gives the trainer and the change in its weights."""
    tiny_model(hidden_size=128, intermediate_size=192, initializer_range=0.05).save_pretrained(tmp_path / "model")

    def run(stock, adapter, loading=None, **settings):
        def load():
            return AutoModelForCausalLM.from_pretrained(tmp_path / "model", device_map={"": device}, **loading or {})

        settings = SETTINGS | {"use_cpu": device == "cpu", "gradient_accumulation_steps": 2} | settings
        trainer = (DPOTrainer if stock else PPPOTrainer)(
            load(),
            None if adapter else load(),
            (DPOConfig if stock else PPPOConfig)(str(tmp_path / "output"), **settings),
            train_dataset=tiny_pairs(24, prompts=9),
            processing_class=tiny_tokenizer(),
            peft_config=lora() if adapter else None,
        )
        if trainer.accelerator.scaler:  # At the default scale, either trainer might skip a step that the other takes.
            trainer.accelerator.scaler.load_state_dict(trainer.accelerator.scaler.state_dict() | {"scale": 256.0})
        before = flat_weights(trainer)
        trainer.train()
        assert stock or trainer.scorer.packed
        return trainer, flat_weights(trainer) - before

    return run


def flat_weights(trainer):
    return torch.cat([weight.float().flatten() for weight in weights(trainer).values()])


def assert_as_close_as_stock(run, adapter, loading=None, exact_loading=None, **settings):
    exact, exact_update = run(True, adapter, exact_loading)
    (_, stock_update), (ours, update) = (run(stock, adapter, loading, **settings) for stock in (True, False))
    stock_error, error = ((found - exact_update).norm() / exact_update.norm() for found in (stock_update, update))
    assert error < min(2 * stock_error + 0.005, 0.2)
    assert logged(ours) == pytest.approx(logged(exact), abs=0.02)


@pytest.mark.parametrize("adapter", [False, True])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision(run, device, precision, adapter):
    if (device, precision) == ("cpu", "fp16"):
        pytest.skip("accelerate has no fp16 on the CPU")
    assert_as_close_as_stock(run, adapter, **{precision: True})


def test_float32_is_stock_trls_update(run):
    (ours, update), (stock, stock_update) = run(False, False), run(True, False)
    assert logged(ours) == pytest.approx(logged(stock), abs=1e-4)
    torch.testing.assert_close(update, stock_update, rtol=0, atol=1e-5)


@pytest.mark.skipif(not find_spec("bitsandbytes"), reason="needs bitsandbytes")
def test_4_bit(run):
    def loading(dtype):
        options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
        return {"quantization_config": BitsAndBytesConfig(load_in_4bit=True, **options)}

    assert_as_close_as_stock(run, True, loading(torch.bfloat16), loading(torch.float32), bf16=True)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.skipif(not find_spec("flash_attn"), reason="needs flash-attn")
def test_flash_attention(run, device):
    loading = {"attn_implementation": "flash_attention_2", "dtype": torch.bfloat16}
    assert_as_close_as_stock(run, True, loading, bf16=True)
