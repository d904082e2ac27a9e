"""Binary losses (ℓ₀, ℓ₁) from potentials and from other losses (Theorem 15, Lemma 19, Remark 9).

Each is a `FunctionLoss`: it has `loss_0`, `loss_1`, `link`, `choice` and `conjugate`, and can be a `choice_loss`.
"""

from collections.abc import Callable

from torch import Tensor

from ..objectives.potential import Potential
from ..objectives.proper_losses import PROPER_LOSSES, FunctionLoss
from ..objectives.registry import Spec, name_of
from .arrays import Numbers, as_probabilities, as_scalar, require, times
from .bregman import as_potential


def labelled_loss(function: Callable[[Tensor], Tensor | tuple[Tensor, Tensor]], label: str) -> FunctionLoss:
    loss = FunctionLoss(function)
    loss.label = label
    return loss


def as_loss(loss: Spec, **parameters: object) -> FunctionLoss:
    """The partial losses of a `choice_loss` name or of a `Potential`. A function is taken as it is, proper or not."""
    if isinstance(loss, str) or parameters:
        loss = PROPER_LOSSES.build("choice_loss", loss, parameters)
    if isinstance(loss, FunctionLoss):
        return loss
    if not isinstance(loss, Potential):
        return labelled_loss(loss, name_of(loss))
    potential = loss

    def partial_losses(p: Tensor) -> tuple[Tensor, Tensor]:
        value, slope = potential(p), potential.link(p)
        return times(p, slope) - value, times(p - 1, slope) - value

    return labelled_loss(partial_losses, str(potential))


def loss_from_potential(potential: Spec, **parameters: object) -> FunctionLoss:
    """Theorem 15: ℓ₀ = −φ + p·H and ℓ₁ = −φ − (1−p)·H, strictly proper for a strictly convex φ."""
    return as_loss(as_potential(potential, **parameters))


def expected_loss(loss: Spec, truth: Numbers, report: Numbers) -> Tensor:
    """L(p, q) = p·ℓ₁(q) + (1−p)·ℓ₀(q)."""
    pair, p, q = as_loss(loss), as_probabilities("truth", truth), as_probabilities("report", report)
    return times(p, pair.loss_1(q)) + times(1 - p, pair.loss_0(q))


def rescale(loss: Spec, scale: float = 1.0, margin: float = 0.0) -> FunctionLoss:
    """Lemma 19: (a·ℓ₀, a·ℓ₁ + c) for a = `scale` and c = `margin`. Its conjugate is a·φ*((x + c)/a)."""
    pair, a, c = as_loss(loss), as_scalar("scale", scale), as_scalar("margin", margin)
    require("scale", a, a > 0, "above 0")
    return labelled_loss(
        lambda p: (a * pair.loss_0(p), a * pair.loss_1(p) + c), f"rescale({pair}, scale={scale}, margin={margin})"
    )


def flip(loss: Spec) -> FunctionLoss:
    """Remark 9: the loss with its two classes exchanged, (ℓ₁(1−p), ℓ₀(1−p))."""
    pair = as_loss(loss)
    # A symmetric FunctionLoss has ℓ₀(p) = ℓ₁(1 − p), with the care that a tiny p needs.
    loss_0, loss_1 = FunctionLoss(pair.loss_1).loss_0, FunctionLoss(pair.loss_0).loss_0
    return labelled_loss(lambda p: (loss_0(p), loss_1(p)), f"flip({pair})")
