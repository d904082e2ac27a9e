"""Calculus on elementwise torch functions, and probabilities held as logarithms."""

from collections.abc import Callable

import torch
from torch import Tensor

Elementwise = Callable[[Tensor], Tensor]

# The largest probability below 1 that float32 holds. A certain completion counts as this, so its odds are finite.
ALMOST_CERTAIN = -(2.0**-24)


def precise(values: Tensor) -> Tensor:
    """`values` in float64, which autocast leaves alone. Apple's GPUs have none, so there they move to the CPU."""
    return (values.cpu() if values.is_mps else values).double()


def softplus(x: Tensor) -> Tensor:
    """log(1 + eˣ), without the switch to x above 20 that torch's own makes."""
    return -torch.nn.functional.logsigmoid(-x)


def logit_of_log(log_p: Tensor) -> Tensor:
    """log(p / (1 − p)) from log p."""
    log_p = log_p.clamp(max=ALMOST_CERTAIN)
    return log_p - torch.log(-torch.expm1(log_p))


def derivative(function: Elementwise, x: Tensor) -> Tensor:
    """The derivative of `function` at each element of `x`, itself differentiable where `x` is."""
    differentiable = x.requires_grad and torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        point = x.clone() if differentiable else x.detach().clone().requires_grad_()
        values = function(point)
        if not values.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(values.sum(), point, create_graph=differentiable, materialize_grads=True)[0]


@torch.no_grad()
def solve_increasing(function: Elementwise, target: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Where in [low, high] an increasing `function` meets `target`, or the nearer end if it does not.

    Each round tries 63 points at once: 9 rounds reach float64's resolution where bisection takes 54, and none of
    them waits for the device.
    """
    start = torch.zeros_like(target) + low
    width = torch.zeros_like(target) + (high - low)
    offsets = torch.arange(1, 64, dtype=target.dtype, device=target.device)
    for _ in range(9):
        width = width / 64
        below = function(start[..., None] + width[..., None] * offsets) < target[..., None]
        start = start + width * below.sum(-1)
    return start + width / 2
