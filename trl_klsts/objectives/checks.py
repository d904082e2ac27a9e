"""Numerical checks of the conditions that the theory puts on a function.

Each `find_*` returns the place where the condition fails, in words, or None.
"""

import torch
from torch import Tensor

from .numerics import Elementwise, derivative

REALS = torch.arange(-800, 801, dtype=torch.float64, device="cpu") / 40
# Symmetric about ½, so reversing it gives 1 − p.
PROBABILITIES = REALS[REALS.abs() <= 9].sigmoid()


def refuse(problem: str | None, condition: str) -> None:
    if problem is not None:
        raise ValueError(f"it is not {condition}: {problem}")


def find_undefined(values: Tensor, points: Tensor, variable: str) -> str | None:
    if (index := _most_central(~values.isfinite())) is None:
        return None
    return f"it gives {values[index].item()} at {variable} = {points[index]:.6g}"


def find_non_increase(values: Tensor, points: Tensor, variable: str, symbol: str) -> str | None:
    """Where `values` falls or is level. A curve that levels off only through rounding, as tanh does, passes."""
    rises, sizes = values.diff(), values[1:].abs()
    level = rises <= 1e-13 * sizes
    steep = torch.nn.functional.pad(rises > 1e-7 * sizes.clamp(min=1), (1, 1))
    faults = (rises < -1e-9 * sizes.clamp(min=1)) | (level & (steep[:-2] | steep[2:])) | level.all()
    if (index := _most_central(faults)) is None:
        return None
    return " and ".join(f"{symbol} = {values[i]:.6g} at {variable} = {points[i]:.6g}" for i in (index, index + 1))


def find_ineligibility(link: Elementwise) -> str | None:
    """Where H(½ + δ) + H(½ − δ) < 0, so that the two choice probabilities would add up to more than 1."""
    values = link(PROBABILITIES)
    sums = values + values.flip(0)
    if (index := _most_central(sums < -1e-9 * values.abs().clamp(min=1))) is None:
        return None
    return f"H(½+δ) + H(½−δ) = {sums[index]:.6g} at δ = {abs(PROBABILITIES[index] - 0.5):.4f}"


def find_impropriety(loss_0: Elementwise, loss_1: Elementwise) -> str | None:
    """A true probability p at which predicting p is not a stationary point of the expected loss."""
    p = PROBABILITIES
    pull_down, pull_up = (1 - p) * derivative(loss_0, p), p * derivative(loss_1, p)
    slopes = pull_down + pull_up
    if (index := _most_central(slopes.abs() > 1e-6 * (pull_down.abs() + pull_up.abs()) + 1e-12)) is None:
        return None
    direction = "less" if slopes[index] > 0 else "more"
    return f"when the truth is p = {p[index]:.6g}, predicting slightly {direction} has a lower expected loss"


def refuse_unusable(function: Elementwise, points: Tensor, variable: str) -> None:
    """Require finite values, one for each element, that autograd can differentiate."""
    with torch.inference_mode(False), torch.enable_grad():
        try:
            values = function(points.clone().requires_grad_())
        except (ArithmeticError, RuntimeError, TypeError, ValueError) as error:
            raise ValueError(f"it fails on a torch tensor: {error}") from error
    if not isinstance(values, Tensor) or values.shape != points.shape or not values.requires_grad:
        raise ValueError("it must return a tensor of its argument's shape, computed from it with torch operations")
    refuse(find_undefined(values.detach(), points, variable), "finite")
    refuse(find_undefined(derivative(function, points), points, variable), "differentiable")


def _most_central(faults: Tensor) -> int | None:
    indices = faults.nonzero().flatten()
    return int(indices[(indices - len(faults) // 2).abs().argmin()]) if len(indices) else None
