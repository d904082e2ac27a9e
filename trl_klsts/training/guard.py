"""Stopping a run that would train on NaN or on nothing."""

import torch
from accelerate import Accelerator
from torch import Tensor

from .loss_plan import LossPlan

# The gradient norm squares its terms, so float32 overflows from about here.
_TOO_STEEP = 1e18
# Far below Adam's epsilon, so that the weights do not move.
_TOO_FLAT = 1e-10
# A loss that is level on some pairs may rightly give no gradient for a few steps.
_PATIENCE = 10


class Guard:
    """Watches each pass without waiting for the device, and decides once a step, with all ranks."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.accelerator = accelerator
        self._flags = torch.zeros(2, device=accelerator.device)  # (overflowed, had a gradient)

    def watch(self, loss: Tensor, logps: Tensor) -> None:
        steepest = torch.autograd.grad(loss, logps, retain_graph=True)[0].abs().max()
        self._flags += torch.stack([~(loss.isfinite() & (steepest < _TOO_STEEP)), steepest > _TOO_FLAT])

    def check(self, plan: LossPlan, step: int, last_step: int) -> None:
        """Call before the last backward pass of `step`, counted from 1: DeepSpeed updates the weights within it."""
        overflowed, had_gradient = self.accelerator.reduce(self._flags, "sum").tolist()
        if overflowed:
            raise overflow_error(plan, step, "loss or its gradient")
        if not had_gradient and step == min(_PATIENCE, last_step):
            raise RuntimeError(
                f"{plan} gave no gradient in its first {step} step(s), so nothing is being learnt. A bounded link or "
                "surrogate is level on long completions: set `length_correction='kl'`, or lower `beta`. A hinge is "
                "level where the margin is already met: raise `margin`."
            )


def overflow_error(plan: LossPlan, step: int, what: str) -> FloatingPointError:
    return FloatingPointError(
        f"The {what} overflowed or is NaN at step {step}, so training stopped before that update. The objective is "
        f"{plan}. If it is steep, set `length_correction='kl'`, lower `beta`, or take a surrogate that grows no faster "
        "than `logistic`. Otherwise the model diverged: lower `learning_rate`, or use bf16 in place of fp16."
    )
