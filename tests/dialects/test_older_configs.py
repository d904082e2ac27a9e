"""Older scripts' config calls, held against the formulas of the trainers that they were written for."""

import dataclasses
from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import logsigmoid
from trl import DPOConfig
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig

from trl_klsts import PPPOConfig
from trl_klsts.training.loss_plan import plan_losses

GENERATOR = torch.Generator().manual_seed(0)
CHOSEN, REJECTED = -torch.rand(6, 5, generator=GENERATOR) * 3, -torch.rand(6, 5, generator=GENERATOR) * 3


def objective_of(**keywords):
    (objective,) = plan_losses(PPPOConfig(**keywords)).objectives
    return objective


def pair_losses(objective):
    log_probs = torch.cat([CHOSEN, REJECTED])
    return objective(log_probs, torch.ones_like(log_probs, dtype=torch.bool)).losses


@pytest.mark.parity
@pytest.mark.parametrize(
    "keywords",
    [
        {"cpo_alpha": 0.5},
        {"simpo_gamma": 2.0, "beta": 0.3, "label_smoothing": 0.1},
        {"loss_type": "hinge", "cpo_alpha": 0.2, "label_smoothing": 0.1},
        {"loss_type": "simpo", "simpo_gamma": 0.8},
        {"loss_type": "simpo", "cpo_alpha": 0.0, "beta": 2.5},
        {"loss_type": "simpo", "cpo_alpha": 0.3, "alpha": -0.4},
        {"loss_type": "alphapo", "cpo_alpha": 1.0, "alpha": 0.5},
        {"loss_type": "alphapo", "simpo_gamma": 0.2},
    ],
    ids=str,
)
def test_cpo_config_keywords_give_cpo_trainers_loss(keywords):
    theirs = CPOConfig(use_cpu=True, **keywords)
    trainer = SimpleNamespace(**vars(theirs), accelerator=SimpleNamespace(device="cpu"))
    reduce = torch.mean if theirs.loss_type == "simpo" else torch.sum
    expected, _, _ = CPOTrainer.cpo_loss(trainer, reduce(CHOSEN, 1), reduce(REJECTED, 1))
    objective = objective_of(**keywords)
    torch.testing.assert_close(pair_losses(objective), expected)
    assert objective.nll_weight == theirs.cpo_alpha


@pytest.mark.parametrize(
    ("loss_type", "shape"), [("sigmoid", lambda z: -logsigmoid(z)), ("hinge", lambda z: (1 - z).relu())]
)
def test_simpo_config_keywords_give_the_papers_loss(loss_type, shape):
    objective = objective_of(loss_type=loss_type, beta=2.5, gamma_beta_ratio=0.55)
    torch.testing.assert_close(pair_losses(objective), shape(2.5 * (CHOSEN.mean(1) - REJECTED.mean(1) - 0.55)))
    assert objective.nll_weight == 0


@pytest.mark.parity
@pytest.mark.parametrize(("config_class", "loss_type"), [(DPOConfig, None), (CPOConfig, "cpo"), (ORPOConfig, "orpo")])
def test_every_default_of_trls_configs_is_accepted(config_class, loss_type):
    defaults = {
        field.name: field.default
        for field in dataclasses.fields(config_class)
        if field.default is not dataclasses.MISSING
    }
    assert PPPOConfig(**defaults).loss_type == ["cpo" if config_class is CPOConfig else "sigmoid"]
    assert PPPOConfig(**defaults | {"loss_type": loss_type or "ipo"}).loss_type == [loss_type or "ipo"]


def test_an_older_dpo_call_is_announced_once(caplog):
    config = PPPOConfig(
        "out", evaluation_strategy="epoch", warmup_ratio=0.1, rpo_alpha=1.0, max_target_length=64, reference_free=False
    )
    copy = dataclasses.replace(config, learning_rate=1e-5)
    assert (copy.eval_strategy, copy.warmup_steps, copy.max_completion_length) == ("epoch", 0.1, 64)
    assert (copy.loss_type, copy.loss_weights) == (["sigmoid", "sft"], [1.0, 1.0])
    assert caplog.text.count("`warmup_ratio`") == 1
