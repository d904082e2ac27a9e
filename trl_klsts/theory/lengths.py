"""Length corrections of a single completion (Lemma 20)."""

import math

import torch
from torch import Tensor

from ..objectives.length import LENGTH_MEANS
from ..objectives.registry import Spec
from .arrays import Numbers, as_probabilities, require


def length_mean(token_probabilities: Numbers, generator: Spec = "kl") -> float:
    """The π̃ that minimises Σₖ D(π̃‖pₖ) for a convex `generator`, or that a `length_correction` name gives."""
    return math.exp(_log_mean(_logps(token_probabilities), generator))


def length_exponent(token_probabilities: Numbers) -> float:
    """The α for which the Itakura-Saito mean of n tokens is their product times exp(α·n)."""
    logps = _logps(token_probabilities)
    return (_log_mean(logps, "is") - logps.sum().item()) / len(logps)


def _log_mean(logps: Tensor, generator: Spec) -> float:
    mean = LENGTH_MEANS.build("generator", generator)
    return mean(logps[None], torch.ones(1, len(logps), dtype=torch.bool)).item()


def _logps(token_probabilities: Numbers) -> Tensor:
    p = as_probabilities("token_probabilities", token_probabilities)
    if p.ndim != 1 or not len(p):
        raise ValueError(f"`token_probabilities` must list one or more tokens, not have the shape {tuple(p.shape)}.")
    require("token_probabilities", p, p > 0, "above 0")
    return p.log()
