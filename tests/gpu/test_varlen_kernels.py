"""The real variable-length kernels, which would otherwise be passed over with only a notice."""

from importlib.util import find_spec

import pytest
import torch
from trl.trainer.utils import add_fused_lm_head

from tests.scoring.test_trie import random_rows
from tests.tiny import tiny_model
from trl_klsts.scoring import packing
from trl_klsts.scoring.rows import pad_rows
from trl_klsts.scoring.scorer import Scorer

FLASH = pytest.param(
    "flash_attention_2", marks=pytest.mark.skipif(not find_spec("flash_attn"), reason="needs flash-attn")
)
LAYOUTS = {
    "as many keys as queries": {"num_key_value_heads": 4},
    "grouped queries": {},
    "window": {"use_sliding_window": True, "sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
}


def scores_and_gradients(layout, device, dtype, backend, packed):
    model = tiny_model("qwen2", hidden_size=128, initializer_range=0.05, **LAYOUTS[layout]).to(device, dtype)
    model.set_attn_implementation(backend)
    model.activation_checkpointing_enable()
    add_fused_lm_head(model)
    rows = random_rows(3) + random_rows(5)
    batch = {key: value.to(device) for key, value in pad_rows(rows, 0).items()}
    scores = Scorer(model, packed, 0).score(model, batch, rows).log_probs
    scores.sum().backward()
    return scores.detach().float(), torch.cat([weight.grad.float().flatten() for weight in model.parameters()])


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["sdpa", FLASH])
def test_the_kernel_is_used_and_agrees_with_padded_eager_attention(device, backend, dtype, layout, monkeypatch):
    if device == "cpu" and backend != "sdpa":
        pytest.skip("flash attention has no CPU kernel")
    if device == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the kernels need an Ampere GPU or a later one")
    by_branch, fallbacks = packing.attend_by_branch, []
    monkeypatch.setattr(packing, "attend_by_branch", lambda *args, **kw: fallbacks.append(1) or by_branch(*args, **kw))
    found = scores_and_gradients(layout, device, dtype, backend, packed=True)
    assert bool(fallbacks) == (device == "cpu")
    expected = scores_and_gradients(layout, device, torch.float32, "eager", packed=False)
    torch.testing.assert_close(found[0], expected[0], rtol=0, atol=0.06)
    assert (found[1] - expected[1]).norm() < 0.04 * expected[1].norm()
