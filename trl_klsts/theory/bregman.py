"""Bregman divergences and convex conjugates (Section 2.1)."""

from collections.abc import Callable

from torch import Tensor

from ..objectives.numerics import derivative
from ..objectives.potential import Potential
from ..objectives.potentials import POTENTIALS
from ..objectives.registry import Spec
from .arrays import Numbers, as_numbers, as_probabilities, times


def as_potential(potential: Spec, **parameters: object) -> Potential:
    """The strictly convex potential that a name, an import path or a function stands for. It need not be eligible."""
    return POTENTIALS.build("potential", potential, parameters)


def bregman_divergence(phi: Callable[[Tensor], Tensor] | str, u: Numbers, v: Numbers) -> Tensor:
    """D(u‖v) = φ(u) − φ(v) − (u − v)·∇φ(v).

    A φ that reduces the last axis gives one divergence a vector, and an elementwise φ one an element.
    """
    function = as_potential(phi) if isinstance(phi, str) else phi
    if isinstance(function, Potential):
        u, v = as_probabilities("u", u), as_probabilities("v", v)
        slope = function.link(v)
    else:
        u, v = as_numbers("u", u), as_numbers("v", v)
        slope = derivative(function, v)
    at_v, linear_part = function(v), times(u - v, slope)
    return function(u) - at_v - (linear_part if at_v.shape == v.shape else linear_part.sum(-1))


def conjugate(potential: Spec, x: Numbers) -> Tensor:
    """φ*(x), the supremum of p·x − φ(p) over [0, 1]."""
    return as_potential(potential).conjugate(as_numbers("x", x))


def fenchel_young(potential: Spec, p: Numbers, x: Numbers) -> Tensor:
    """φ(p) + φ*(x) − p·x. At x = H(q) it is D(p‖q)."""
    phi, p, x = as_potential(potential), as_probabilities("p", p), as_numbers("x", x)
    return phi(p) + phi.conjugate(x) - p * x
