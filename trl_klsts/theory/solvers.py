"""scipy's quadrature and optimisers, on torch functions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy import integrate, optimize
from torch import Tensor

from ..objectives.numerics import Elementwise


def integral(function: Elementwise, start: float, ends: Tensor) -> Tensor:
    """The integral of `function` from `start` to each of `ends`, which autograd can differentiate once."""
    points, places = torch.cat([ends.new_tensor([start]), ends.detach().flatten()]).unique(return_inverse=True)
    lows, widths = points[:-1], points.diff()
    parts = torch.zeros_like(widths)
    if len(parts):
        with torch.no_grad():
            # One error bound serves all the gaps between neighbouring ends, so each is measured in its own units.
            sizes = torch.stack([function(lows + share * widths) for share in (0.1, 0.5, 0.9)]).abs().amax(0)
            sizes = sizes.where(sizes > 0, 1.0)
            means, _ = integrate.quad_vec(
                lambda share: (function(lows + share * widths) / sizes).numpy(), 0, 1, epsrel=1e-12, limit=200
            )
        parts = torch.from_numpy(means) * sizes * widths
    # Summing outwards from `start` keeps a huge far part from swamping the near ones.
    below, above = parts[: places[0]], parts[places[0] :]
    totals = torch.cat([-below.flip(0).cumsum(0).flip(0), parts.new_zeros(1), above.cumsum(0)])
    values = totals[places[1:]].view(ends.shape)
    return values + function(ends.detach()).detach() * (ends - ends.detach()) if ends.requires_grad else values


def minimize(function: Callable[[Tensor], Tensor], start: Tensor, **options: Any) -> Tensor:
    """A local minimiser of `function`, by autograd and `scipy.optimize.minimize` with these `options`."""

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        with torch.inference_mode(False), torch.enable_grad():
            variable = torch.tensor(point, requires_grad=True)
            value = function(variable)
            return value.item(), torch.autograd.grad(value, variable)[0].numpy()

    options = {"method": "L-BFGS-B", "options": {"ftol": 1e-15, "gtol": 1e-11, "maxiter": 1000}} | options
    return torch.from_numpy(optimize.minimize(value_and_gradient, start.numpy(), jac=True, **options).x)
