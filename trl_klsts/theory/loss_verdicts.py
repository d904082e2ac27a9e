"""Verdicts on a binary loss: whether it is proper, strictly proper and symmetric."""

import torch

from ..objectives import Surrogate, checks
from ..objectives.checks import PROBABILITIES, find_impropriety, find_non_increase
from ..objectives.proper_losses import FunctionLoss
from .binary import expected_loss
from .verdict import Verdict

# Rounded, so that a witness in the middle reads 0.
REALS = checks.REALS.round(decimals=12) + 0.0
# At a kink H has many values. Looking just beside each point leaves no choice among them to rounding.
BESIDE = 1e-13

ON_PROBABILITIES = f"at {len(PROBABILITIES)} probabilities from {PROBABILITIES[0]:.4f} to {PROBABILITIES[-1]:.4f}"
ON_REALS = f"at {len(REALS)} points from {REALS[0]:g} to {REALS[-1]:g}"
# Round numbers come first, so that a witness is easy to redo by hand.
_ROUND = torch.arange(1, 20, dtype=torch.float64) / 20


def proper(loss: FunctionLoss) -> Verdict:
    for points in (_ROUND, PROBABILITIES):
        losses = expected_loss(loss, points[:, None], points)
        truthful, (lowest, reports) = losses.diagonal(), losses.min(1)
        gains = (truthful - lowest) / truthful.abs().clamp(min=1)
        if gains[i := int(gains.argmax())] > 1e-9:
            return Verdict(
                False,
                f"when the truth is p = {points[i]:.6g}, reporting {points[reports[i]]:.6g} costs {lowest[i]:.9g} "
                f"and reporting the truth {truthful[i]:.9g}",
            )
    # A fault too slight to move the best report by one step of the grid still shows in the slope.
    return Verdict.unless(find_impropriety(loss.loss_0, loss.loss_1), f"no report beats the truth, {ON_PROBABILITIES}")


def strictly_proper(loss: FunctionLoss) -> Verdict:
    """For a proper loss. Where its link is level, two reports cost the same."""
    problem = find_non_increase(loss.link(PROBABILITIES), PROBABILITIES, "p", "ℓ₀ − ℓ₁")
    return Verdict.unless(problem and f"two reports cost the same: {problem}", f"ℓ₀ − ℓ₁ rises, {ON_PROBABILITIES}")


def properness_of_surrogate(psi: Surrogate) -> tuple[Verdict, Verdict]:
    """By Theorem 11, ψ is ℓ₀∘F of a proper pair if it never falls, and of a strictly proper one if it rises."""
    values = psi(REALS)
    falls = -values.diff() / values[1:].abs().clamp(min=1)
    if falls[i := int(falls.argmax())] > 1e-9:
        points = " to ".join(f"ψ({REALS[k]:.6g}) = {values[k]:.6g}" for k in (i, i + 1))
        no = Verdict(False, f"the ℓ₀ of a proper pair never falls, but ψ does, from {points}")
        return no, no
    level = find_non_increase(values, REALS, "x", "ψ")
    return (
        Verdict(True, f"Theorem 11 gives a proper pair, as ψ never falls {ON_REALS}; only its ℓ₀ is trained on"),
        Verdict.unless(level and f"ψ is level: {level}", f"ψ rises, {ON_REALS}"),
    )


def symmetric(loss: FunctionLoss, subject: str = "") -> Verdict:
    for points in (_ROUND, PROBABILITIES):
        loss_0, mirrored = loss.loss_0(points + BESIDE), loss.loss_1(1 - points - BESIDE)
        gaps = (loss_0 - mirrored).abs() / loss_0.abs().clamp(min=1)
        if gaps[i := int(gaps.argmax())] > 1e-7:
            values = f"ℓ₀({points[i]:.6g}) = {loss_0[i]:.9g} but ℓ₁({1 - points[i]:.6g}) = {mirrored[i]:.9g}"
            return Verdict(False, subject + values)
    return Verdict(True, f"{subject}ℓ₀(p) = ℓ₁(1−p), {ON_PROBABILITIES}")
