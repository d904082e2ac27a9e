import copy
import json
from dataclasses import replace

import pytest
import torch
from transformers import HfArgumentParser

from tests.tiny import tiny_pairs
from tests.training.runs import logged, lora, trained
from trl_klsts import PPPOConfig


def test_the_default_config_needs_no_gpu():
    config = PPPOConfig()
    assert config.bf16 == (torch.cuda.is_available() and torch.cuda.is_bf16_supported())
    assert (config.loss_type, config.beta) == (["sigmoid"], 0.1)


def test_an_unset_beta_follows_the_loss_even_in_a_copy():
    assert PPPOConfig(loss_type="simpo").beta == 2
    assert replace(PPPOConfig(), loss_type="simpo").beta == 2
    assert replace(PPPOConfig(beta=0.1), loss_type="simpo").beta == 0.1


def test_the_config_parses_from_a_command_line():
    arguments = [
        "--loss_type",
        "pmpo",
        "--surrogate",
        "alpha",
        "--surrogate_kwargs",
        '{"a": -0.25}',
        "--reference_free",
    ]
    (config,) = HfArgumentParser(PPPOConfig).parse_args_into_dataclasses(arguments)
    assert (config.surrogate, config.surrogate_kwargs, config.reference_free) == ("alpha", {"a": -0.25}, True)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss_type": "simpoo"}, "Did you mean 'simpo'"),
        ({"loss_type": []}, "empty"),
        ({"loss_type": "hinge", "margin": 1.0}, "`margin` is set, but `loss_type` hinge does not read it"),
        ({"potential": "tsallis"}, "These do: phipo"),
        ({"loss_type": "pppo", "surrogate_kwargs": {"a": 1}}, "`surrogate_kwargs` is set"),
        ({"loss_type": ["simpo", "hinge"], "reference_free": True}, "hinge always uses a reference"),
        ({"loss_type": ["pppo", "sft"], "loss_weights": [1.0]}, "`loss_weights` needs a number for each"),
        ({"loss_type": "simpo", "f_divergence_type": "js_divergence"}, "`f_divergence_type` acts on"),
        ({"loss_type": "apo_zero", "f_divergence_type": "js_divergence"}, "not defined"),
        ({"loss_type": "exo_pair"}, "needs a `label_smoothing`"),
        ({"label_smoothing": 0.5}, "below 0.5"),
        ({"tie_loss": "davidson"}, "without `label_column`"),
        ({"choice_loss_kwargs": "tau=2"}, "must be a mapping"),
        ({"beta": -0.1}, "at least 0"),
    ],
)
def test_mistakes_are_refused_when_the_config_is_built(settings, message):
    with pytest.raises(ValueError, match=message):
        PPPOConfig(**settings)


@pytest.mark.parametrize(
    "settings",
    [
        {"label_smoothing": 0.1, "loss_type": "hinge"},
        {"discopop_tau": 0.1},
        {"label_smoothing_factor": 0.1},
        {"sync_ref_model": True, "loss_type": "simpo"},
    ],
)
def test_an_unread_field_of_trls_gets_a_notice(caplog, settings):
    PPPOConfig(**settings)
    assert f"`{next(iter(settings))}` has no effect" in caplog.text


def test_a_lambda_trains_saves_and_is_named_in_the_card(tmp_path, caplog):
    trainer = trained(
        tmp_path, loss_type="pmpo", surrogate=lambda x: x + x**3, save_strategy="steps", peft_config=lora()
    )
    trainer.save_model(tmp_path / "final")
    description = "pmpo(psi=<lambda>, G=log, length_correction=none, beta=0.1)"
    assert f"Objective: {description}" in caplog.text
    for folder in (tmp_path, tmp_path / "final", tmp_path / "checkpoint-3"):
        assert (folder / "README.md").read_text().count(description) == 1
    assert "<lambda>" in json.loads(trainer.args.to_json_string())["surrogate"]
    assert callable(copy.deepcopy(trainer.args).surrogate)


def test_logged_rewards_are_the_objectives_own(tmp_path):
    settings = {"per_device_train_batch_size": 1, "max_steps": 1}
    trainer = trained(
        tmp_path, loss_type="pmpo", surrogate="linear", policy_loss="square", reference_free=True, **settings
    )
    (margin,), (chosen,), (rejected,) = (
        logged(trainer, f"rewards/{name}") for name in ("margins", "chosen", "rejected")
    )
    assert logged(trainer) == pytest.approx([-margin])
    assert margin == pytest.approx(chosen - rejected, abs=1e-6)
    assert -2 < chosen < -1.9  # beta · (2p − 1), for a token probability near 1/264


def test_an_overflow_stops_the_run_before_the_update(tmp_path):
    with pytest.raises(FloatingPointError, match="step 1.*length_correction='kl'"):
        trained(tmp_path, policy_loss="matsushita", length_correction="none", reference_free=True)


def test_a_loss_with_no_gradient_stops_the_run(tmp_path):
    data = tiny_pairs().map(lambda row: {side: row[side] * 3 for side in ("chosen", "rejected")})
    with pytest.raises(RuntimeError, match="no gradient.*length_correction='kl'"):
        trained(tmp_path, data=data, policy_loss="square", length_correction="none")
