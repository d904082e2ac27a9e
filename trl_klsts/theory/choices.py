"""Tables of choice probabilities, and their extension to lotteries (equation 4)."""

import torch
from torch import Tensor

from ..objectives import Objective
from ..objectives.numerics import Elementwise
from .arrays import Numbers, as_numbers, as_probabilities, as_scalar
from .calibration import choice_function

# Probabilities that are closer than this count as equal.
TOLERANCE = 1e-10
_MAX_EXPANDED = 50


def choice_table(choice: Objective | Elementwise, utilities: Numbers) -> Tensor:
    """The table F(uᵢ − uⱼ), for a choice function or that of an objective."""
    u = as_numbers("utilities", utilities)
    if u.ndim != 1:
        raise ValueError(f"`utilities` must be a list of numbers, not have the shape {tuple(u.shape)}.")
    return (choice_function(choice) if isinstance(choice, Objective) else choice)(u[:, None] - u)


def as_table(table: Numbers, most: int) -> Tensor:
    """A square table of p(i ≻ j). What p(i ≻ j) and p(j ≻ i) leave of 1 is the probability of abstaining."""
    if str(dtype := getattr(table, "dtype", "")).endswith(("float32", "float16")):
        raise ValueError(f"`table` is in {dtype}, whose rounding would pass for abstention. Compute it in float64.")
    p = as_probabilities("table", table).detach()
    if p.ndim != 2 or p.shape[0] != p.shape[1] or not len(p):
        raise ValueError(f"`table` must be square, not have the shape {tuple(p.shape)}.")
    if len(p) > most:
        raise ValueError(f"`table` has {len(p)} alternatives, and the limit here is {most}.")
    if (excess := p + p.T > 1 + TOLERANCE).any():
        i, j = excess.nonzero()[0].tolist()
        raise ValueError(f"`table` has table[{i}, {j}] + table[{j}, {i}] = {p[i, j] + p[j, i]:.12g}, which is above 1.")
    return p


def lottery_table(table: Numbers, alpha: float) -> Tensor:
    """Choice probabilities among all n² lotteries. Number i·n + j shows i with probability `alpha`, and otherwise j."""
    p, share = as_table(table, _MAX_EXPANDED), as_probabilities("alpha", as_scalar("alpha", alpha))
    sure = torch.eye(len(p), dtype=p.dtype)
    mixtures = (share * sure[:, None] + (1 - share) * sure).flatten(0, 1)
    return mixtures @ p @ mixtures.T


def ranks(values: Tensor, tolerance: float = TOLERANCE) -> Tensor:
    """Each value's place among the distinct values, from 0 up."""
    ordered, order = values.flatten().sort()
    places = torch.cat([order.new_zeros(1), (ordered.diff() > tolerance).cumsum(0)])
    return places[order.argsort()].view(values.shape)
