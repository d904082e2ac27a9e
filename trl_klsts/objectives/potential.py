"""A convex potential φ on [0, 1], and all that follows from it (Theorems 7 and 15)."""

from functools import cached_property

import torch
from torch import Tensor

from .checks import PROBABILITIES, find_non_increase, refuse, refuse_unusable
from .numerics import Elementwise, derivative, solve_increasing
from .registry import Part


class Potential(Part):
    """A subclass gives φ as `__call__`. It may also give in closed form what is derived here."""

    def __call__(self, p: Tensor) -> Tensor:
        raise NotImplementedError

    def link(self, p: Tensor) -> Tensor:
        """H = φ′."""
        return derivative(self, p)

    def choice(self, x: Tensor) -> Tensor:
        """F = H⁻¹, which is 0 below the range of H and 1 above it. It carries no gradient unless overridden."""
        # Above a logit of 36, float64 rounds the probability to 1.
        logit = solve_increasing(lambda t: self.link(t.sigmoid()), x.double(), self._logit_range[0], 36.0)
        return logit.sigmoid()

    def conjugate(self, x: Tensor) -> Tensor:
        """φ*(x), the supremum of p·x − φ(p) over [0, 1]. Holding the maximiser fixed makes its gradient F(x)."""
        best = self.choice(x.detach())
        return best * x - self(best)

    def value_at_logit(self, logit: Tensor) -> Tensor:
        """φ(σ(logit))."""
        return self(self._fold(logit)[0].clamp(*self._logit_range).sigmoid())

    def link_at_logit(self, logit: Tensor) -> Tensor:
        """H(σ(logit)), continued along its tangent where float64 cannot tell the probability from 0 or 1."""
        logit, sign = self._fold(logit)
        inside = logit.clamp(*self._logit_range)
        beyond = logit - inside
        low_slope, high_slope = self._end_slopes
        return sign * (self.link(inside.sigmoid()) + torch.where(beyond < 0, low_slope * beyond, high_slope * beyond))

    @cached_property
    def symmetric(self) -> bool:
        values = self(PROBABILITIES)
        return torch.allclose(values, values.flip(0), rtol=1e-9, atol=1e-12)

    def check(self) -> None:
        refuse_unusable(self, PROBABILITIES, "p")
        refuse(find_non_increase(self.link(PROBABILITIES), PROBABILITIES, "p", "its slope H"), "strictly convex")

    def _fold(self, logit: Tensor) -> tuple[Tensor, Tensor]:
        """Mirror a symmetric φ onto the side near 0, where probabilities keep their precision."""
        sign = 1 - 2 * ((logit > 0) & self.symmetric).to(logit.dtype)
        return sign * logit, sign

    @cached_property
    def _logit_range(self) -> tuple[float, float]:
        # A formula that passes through 1 − p may break down long before p underflows.
        return (-200.0 if self._slopes(-200.0).isfinite().all() else -25.0), 20.0

    @cached_property
    def _end_slopes(self) -> list[float]:
        return self._slopes(*self._logit_range).tolist()

    def _slopes(self, *logits: float) -> Tensor:
        return derivative(lambda t: self.link(t.sigmoid()), PROBABILITIES.new_tensor(logits))


class FunctionPotential(Potential):
    """A potential of which only φ is known."""

    def __init__(self, function: Elementwise) -> None:
        self.function = function

    def __call__(self, p: Tensor) -> Tensor:
        return self.function(p)
