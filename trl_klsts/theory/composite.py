"""A proper pair behind any increasing function (Theorem 11 and Lemma Y)."""

import torch
from torch import Tensor

from ..objectives.checks import PROBABILITIES, REALS, find_non_increase, refuse_unusable
from ..objectives.numerics import Elementwise, derivative, solve_increasing
from ..objectives.proper_losses import FunctionLoss
from ..objectives.registry import Spec, name_of
from ..objectives.surrogates import SURROGATES
from .arrays import as_scalar, require
from .binary import labelled_loss
from .solvers import integral


def complete_loss(loss_0: Elementwise, anchor: float = 0.5) -> FunctionLoss:
    """Lemma Y: the ℓ₁ that makes a strictly increasing `loss_0` strictly proper. It is found by quadrature.

    ℓ₁(p) = K − ∫ₐᵖ ℓ₀(t)/t² dt − (1−p)/p·ℓ₀(p), where a is `anchor` and K makes the two losses meet there.
    """
    _require_increasing("loss_0", loss_0, PROBABILITIES, "p")
    return lemma_y(loss_0, anchor, f"complete_loss({name_of(loss_0)})")


def loss_from_surrogate(surrogate: Spec, choice: Elementwise | None = None, anchor: float = 0.5) -> FunctionLoss:
    """Theorem 11: a strictly proper pair with ℓ₀∘F = ψ. F is `choice`, or else the sigmoid.

    The pair is defined on the range of F, which must hold `anchor`.
    """
    psi = SURROGATES.build("surrogate", surrogate)
    inverse = torch.logit if choice is None else _inverse(choice)
    label = f"loss_from_surrogate({psi}, {'sigmoid' if choice is None else name_of(choice)})"
    return lemma_y(lambda p: psi(inverse(p)), anchor, label)


def lemma_y(loss_0: Elementwise, anchor: float, label: str) -> FunctionLoss:
    a = as_scalar("anchor", anchor)
    require("anchor", a, (a > 0) & (a < 1), "strictly between 0 and 1 (from 0 the integral diverges)")
    constant = (loss_0(a) / a).item()

    def partial_losses(p: Tensor) -> tuple[Tensor, Tensor]:
        # With t = σ(s), dt/t² is e⁻ˢ ds, which is smooth where 1/t² has its pole.
        area = integral(lambda s: loss_0(s.sigmoid()) * (-s).exp(), a.logit().item(), p.double().logit())
        value = loss_0(p)
        return value, constant - area - (1 - p) / p * value

    return labelled_loss(partial_losses, label)


def _inverse(choice: Elementwise) -> Elementwise:
    _require_increasing("choice", choice, REALS, "z")
    values = choice(REALS)
    if values.min() < 0 or values.max() > 1:
        raise ValueError(f"`choice` must give probabilities, but runs from {values[0]:.6g} to {values[-1]:.6g}.")

    def inverse(p: Tensor) -> Tensor:
        z = solve_increasing(lambda u: choice(u.sinh()), p.detach().double(), -30.0, 30.0).sinh()
        require("p", p, (choice(z) - p).abs() < 1e-7, "in the range of `choice`")
        return z + (p - p.detach()) / derivative(choice, z) if p.requires_grad else z

    return inverse


def _require_increasing(key: str, function: Elementwise, points: Tensor, variable: str) -> None:
    try:
        refuse_unusable(function, points, variable)
    except ValueError as error:
        raise ValueError(f"`{key}` is refused, because {error}.") from None
    if problem := find_non_increase(function(points), points, variable, key):
        raise ValueError(f"`{key}` must be strictly increasing, but {problem}.")
