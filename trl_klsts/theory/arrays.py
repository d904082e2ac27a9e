"""Turning what a user passes into checked float64 tensors on the CPU."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

Numbers = Tensor | np.ndarray | Iterable[Any] | float


def as_numbers(key: str, values: Numbers) -> Tensor:
    """Finite numbers. A tensor keeps its place in the autograd graph."""
    try:
        tensor = values.cpu().double() if isinstance(values, Tensor) else torch.tensor(np.array(values, dtype=float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{key}` must be numbers in a regular array: {error}.") from None
    require(key, tensor, tensor.isfinite(), "finite")
    return tensor


def as_scalar(key: str, value: float) -> Tensor:
    tensor = as_numbers(key, value)
    if tensor.ndim:
        raise ValueError(f"`{key}` must be a single number, not {value!r}.")
    return tensor


def as_probabilities(key: str, values: Numbers) -> Tensor:
    tensor = as_numbers(key, values)
    require(key, tensor, (tensor >= 0) & (tensor <= 1), "between 0 and 1")
    return tensor


def as_distribution(key: str, values: Numbers) -> Tensor:
    tensor = as_probabilities(key, values).detach()
    if tensor.ndim != 1 or len(tensor) < 2:
        raise ValueError(f"`{key}` must list two or more probabilities, not have the shape {tuple(tensor.shape)}.")
    if abs(tensor.sum() - 1) > 1e-6:
        raise ValueError(f"`{key}` must add up to 1, not to {tensor.sum():.9g}.")
    return tensor / tensor.sum()


def require(key: str, values: Tensor, valid: Tensor, condition: str) -> None:
    """Name the first entry of `values` that is not `valid`."""
    if not valid.all():
        index = tuple((~valid).nonzero()[0].tolist())
        place = f"{key}{list(index)}" if index else "it"
        raise ValueError(f"`{key}` must be {condition}, but {place} is {values[index].tolist()}.")


def require_count(key: str, value: Any, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not least <= value <= most:
        raise ValueError(f"`{key}` must be a whole number from {least} to {most}, not {value!r}.")


def times(weight: Tensor, values: Tensor) -> Tensor:
    """The product in which 0·∞ is 0: what never happens costs nothing."""
    return weight * values.where((weight != 0) | ~values.isinf(), 0)


def first(found: Tensor) -> int | None:
    return int(found.nonzero()[0]) if found.any() else None


def listed(values: Tensor) -> str:
    return f"({', '.join(f'{value:.4g}' for value in values.tolist())})"
