"""Losses on n outcomes (Theorems 5 and 21, Lemma 22).

Such a loss takes reports q along the last axis and returns each outcome's ℓᵢ(q), in the same shape.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ..objectives.registry import Spec
from .arrays import Numbers, as_distribution, require_count
from .binary import as_loss
from .policy import as_link
from .solvers import integral, minimize

MulticlassLoss = Callable[[Tensor], Tensor]

MAX_OUTCOMES = 100


def separable_loss(loss: Spec) -> MulticlassLoss:
    """ℓᵢ(q) = ℓ₁(qᵢ). With more than two outcomes only the log loss stays proper (Theorem 21)."""
    return as_loss(loss).loss_1


def one_vs_rest_loss(loss: Spec) -> MulticlassLoss:
    """Lemma 22: ℓᵢ(q) = ℓ₁(qᵢ) + Σⱼ≠ᵢ ℓ₀(qⱼ), which is as proper as the binary loss."""
    pair = as_loss(loss)
    return lambda q: pair.loss_0(q).sum(-1, keepdim=True) - pair.link(q)


def loss_from_link(link: Spec) -> MulticlassLoss:
    """ℓᵢ(q) = −G(qᵢ) + U(q), with the term U, common to all outcomes, that makes it proper (Theorem 21).

    `link` is what `optimal_policy` takes. The regret of this loss is the divergence that is penalised there.
    """
    of_log = as_link(link)

    def loss(q: Tensor) -> Tensor:
        values = of_log(q.log())
        areas = integral(lambda log_p: of_log(log_p) * log_p.exp(), np.log(0.5), q.log())
        return (q * values - areas).sum(-1, keepdim=True) - values

    return loss


def regret(loss: MulticlassLoss, target: Numbers, report: Numbers) -> float:
    """L(p, q) − L(p, p). For a proper loss it is a Bregman divergence (Theorem 5)."""
    p, q = as_distribution("target", target), as_distribution("report", report)
    if p.shape != q.shape:
        raise ValueError(f"`target` has {len(p)} outcomes but `report` has {len(q)}.")
    # An outcome that never happens costs nothing, even where its loss is infinite.
    at_report, at_target = loss(torch.stack([q, p]).clamp(1e-300, 1 - 2.0**-53))
    return (p * (at_report - at_target))[p > 0].sum().item()


@torch.inference_mode(False)
def best_report(loss: MulticlassLoss, target: Numbers) -> Tensor:
    """The report with the least expected loss that a local search from `target` finds."""
    p = as_distribution("target", target)
    require_count("the number of outcomes", len(p), 2, MAX_OUTCOMES)
    return minimize(
        lambda q: p @ loss(q),
        p.clamp(1e-9, 1 - 1e-9),
        method="SLSQP",
        bounds=[(1e-12, 1 - 1e-12)] * len(p),
        constraints={"type": "eq", "fun": lambda q: q.sum() - 1, "jac": np.ones_like},
        options={"ftol": 1e-15, "maxiter": 200},
    )
