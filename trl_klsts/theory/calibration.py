"""What an objective learns from unlimited votes on one pair."""

import math

import torch
from scipy.optimize import brentq
from torch import Tensor

from ..objectives import Objective, Potential
from ..objectives.numerics import Elementwise, derivative
from .arrays import Numbers, as_numbers, require

# Steps of 0.0005 near 0, and of 5% out to ±44,000.
_MARGINS = 0.01 * (torch.arange(-320, 321, dtype=torch.float64) / 20).sinh()


def choice_function(objective: Objective) -> Elementwise:
    """P(win) at each z: F of the tie model or of the potential. A surrogate names no F, so it gets Bradley-Terry's."""
    if (ties := objective.ties) is not None:
        return lambda z: ties.probabilities(z)[..., 0]
    return objective.shape.choice if isinstance(objective.shape, Potential) else torch.sigmoid


def vote_shares(win: Tensor, lose: Tensor) -> Tensor:
    return torch.stack([win, lose, (1 - win - lose).clamp(min=0)], -1)


def risk(objective: Objective, z: Tensor, shares: Tensor) -> Tensor:
    """The expected loss at z under (win, lose, tie) `shares`. Without a tie model, tied votes are dropped."""
    if objective.ties is not None:
        return objective.loss(z, shares)
    # Each vote is a pair of its own with the winner first, which is how `label_smoothing` meets it.
    return shares[..., 0] * objective.loss(z) + shares[..., 1] * objective.loss(-z)


@torch.inference_mode(False)
def fitted_margin(objective: Objective, shares: Numbers) -> Tensor:
    """The z with the least expected loss for each (win, lose, tie) in `shares`, or ±inf if it runs off."""
    shares = as_numbers("shares", shares).detach()
    if shares.shape[-1:] != (3,):
        raise ValueError(f"`shares` must have (win, lose, tie) on its last axis, not the shape {tuple(shares.shape)}.")
    require("shares", shares, (shares >= 0).all(-1) & (shares.sum(-1) > 0), "at least 0, and not all 0")
    rows = (shares / shares.sum(-1, keepdim=True)).reshape(-1, 3)
    risks = risk(objective, _MARGINS, rows[:, None])
    fits = [_minimiser(objective, row, curve) for row, curve in zip(rows, risks, strict=True)]
    return shares.new_tensor(fits).view(shares.shape[:-1])


def _minimiser(objective: Objective, shares: Tensor, risks: Tensor) -> float:
    margins, risks = _MARGINS[risks.isfinite()], risks[risks.isfinite()]
    lowest = risks <= risks.min() + 1e-14 * risks.min().abs()
    if lowest[0] != lowest[-1]:
        return math.inf if lowest[-1] else -math.inf
    best = int(margins.abs().where(lowest, math.inf).argmin())

    def slope(z: float) -> float:
        return derivative(lambda point: risk(objective, point, shares), shares.new_tensor(z)).item()

    low, high = margins[max(best - 1, 0)].item(), margins[min(best + 1, len(margins) - 1)].item()
    return brentq(slope, low, high, xtol=1e-12) if slope(low) < 0 < slope(high) else margins[best].item()
