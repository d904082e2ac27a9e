"""Running means that stay on the device until they are logged."""

from collections import defaultdict

import torch
from accelerate.utils import gather_object
from torch import Tensor

Mean = tuple[Tensor, Tensor | float]  # a sum, and the count to divide it by


class Tally:
    def __init__(self) -> None:
        self._totals: dict[tuple[str, ...], Tensor] = {}

    def add(self, means: dict[str, Mean]) -> None:
        like = next(iter(means.values()))[0]
        dtype = torch.float32 if like.is_mps else torch.float64
        values = [
            value.detach().to(dtype) if isinstance(value, Tensor) else like.new_full((), value, dtype=dtype)
            for mean in means.values()
            for value in mean
        ]
        names = tuple(means)
        self._totals[names] = self._totals.get(names, 0) + torch.stack(values).view(-1, 2)

    def collect(self) -> dict[str, tuple[float, float]]:
        """Each sum and count over all ranks, which must all call this. The tally starts again from nothing."""
        own = [entry for names, totals in self._totals.items() for entry in zip(names, totals.tolist(), strict=True)]
        self._totals = {}
        merged: dict[str, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        for name, (total, count) in gather_object(own):
            merged[name] = (merged[name][0] + total, merged[name][1] + count)
        return dict(merged)
