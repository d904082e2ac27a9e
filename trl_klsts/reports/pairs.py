"""What figures are computed from: a held-out set's labels, and one model's scores on it."""

from dataclasses import dataclass, fields, replace
from typing import Self

import numpy as np


class _ByPair:
    """A dataclass of arrays that have one row a pair."""

    def select(self, kept: np.ndarray) -> Self:
        columns = {field.name: getattr(self, field.name) for field in fields(self)}  # type: ignore[arg-type]
        return replace(self, **{k: v[kept] for k, v in columns.items() if v is not None})  # type: ignore[type-var]


@dataclass(frozen=True)
class Labels(_ByPair):
    """`prompts` holds a number that the pairs of one prompt share, and `shares` the votes (win, lose, tie)."""

    prompts: np.ndarray
    shares: np.ndarray

    @property
    def winner(self) -> np.ndarray:
        """1 where the first answer won and −1 where the second did; 0 where neither beat both the other and a tie."""
        win, lose, tie = self.shares.T
        return np.sign(win - lose) * (np.maximum(win, lose) > tie)


@dataclass(frozen=True)
class Scores(_ByPair):
    """Two columns are the first and the second answer. A pair that was not scored has NaN `lengths`.

    `z` and `rewards` are the objective's own, which an untrained model lacks. `probabilities` is (win, lose), with a
    third column under a tie model, and None where z stands for no probability.
    """

    lengths: np.ndarray
    logps: np.ndarray
    start_logps: np.ndarray | None = None
    z: np.ndarray | None = None
    rewards: np.ndarray | None = None
    probabilities: np.ndarray | None = None

    @property
    def is_scored(self) -> np.ndarray:
        return ~np.isnan(self.lengths[:, 0])

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(values[self.is_scored]).all() for values in (self.logps, self.z) if values is not None)


def lead(by_side: np.ndarray) -> np.ndarray:
    """How far the first answer is ahead of the second."""
    return by_side[:, 0] - by_side[:, 1]
