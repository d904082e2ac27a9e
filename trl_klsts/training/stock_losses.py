"""TRL's own losses, computed by `DPOTrainer._compute_loss` from scores that are already known."""

from collections import defaultdict
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from trl import DPOTrainer

_ZERO = torch.zeros(1, device="cpu")


class _Unlogged:
    """Takes the place of a tensor that TRL only logs, and whose masking would make the host wait for the GPU."""

    def __getitem__(self, index: Any) -> "_Unlogged":
        return self

    def chunk(self, *args: Any, **kwargs: Any) -> tuple["_Unlogged", "_Unlogged"]:
        return self, self

    def sum(self) -> Tensor:
        return _ZERO


class _OneLoss:
    """The trainer as TRL's method sees it: one loss, known reference scores, and metrics that go nowhere.

    Gathering gives a constant on the host, so the method makes no collective call and never waits for the device.
    """

    def __init__(self, trainer: DPOTrainer, loss_type: str, beta: float, device: torch.device) -> None:
        self._trainer = trainer
        self.loss_types, self.loss_weights, self.beta = [loss_type], [1.0], beta
        self.precompute_ref_logps, self.aux_loss_enabled = True, False
        self.accelerator = SimpleNamespace(device=device, gather=lambda _: _ZERO, gather_for_metrics=lambda _: _ZERO)
        self._metrics: dict[str, Any] = defaultdict(lambda: defaultdict(list))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name)


def stock_loss(
    trainer: DPOTrainer,
    loss_type: str,
    beta: float,
    logps: Tensor,
    completion_mask: Tensor,
    ref_sums: Tensor,
    log_sum_sq_probs: Tensor | None,
) -> Tensor:
    """The mean of one of TRL's losses over a micro-batch."""
    outputs = SimpleNamespace(
        log_probs=logps,
        log_sum_sq_probs=log_sum_sq_probs,
        entropy=logps,
        mean_logits=_Unlogged(),
        is_top1=completion_mask[:, 1:].bool(),
    )
    inputs = dict.fromkeys(("input_ids", "attention_mask", "completion_mask"), completion_mask)
    inputs["ref_chosen_logps"], inputs["ref_rejected_logps"] = ref_sums.chunk(2)
    view = _OneLoss(trainer, loss_type, beta, logps.device)
    return DPOTrainer._compute_loss(view, lambda **_: outputs, inputs, False)
