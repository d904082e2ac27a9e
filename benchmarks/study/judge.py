"""A simulated judge of pairs."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from .worlds import Answers, Worlds

NOISE = 0.4


class Judged(NamedTuple):
    """`shares` is (worlds, pairs, 3): a vote for win, lose or tie."""

    pairs: Answers
    shares: Tensor

    @property
    def outcomes(self) -> Tensor:
        return self.shares[..., 0] - self.shares[..., 1]


@dataclass(frozen=True)
class Judge:
    """Sees the gap in quality through Gaussian noise, plus `length_bias` for each extra token.

    The share `ties` of pairs that look closest are called ties, and the share `flips` of labels is then reversed.
    """

    flips: float = 0.0
    ties: float = 0.0
    length_bias: float = 0.0

    def label(self, worlds: Worlds, pairs: Answers, generator: Generator) -> Tensor:
        first, second = worlds.quality(pairs) + self.length_bias * pairs.lengths
        seen = first - second + NOISE * torch.randn(first.shape, generator=generator)
        is_tie = seen.abs() < seen.abs().quantile(self.ties, dim=-1, keepdim=True)
        wins = (seen > 0) ^ (torch.rand(seen.shape, generator=generator) < self.flips)
        return torch.stack([wins & ~is_tie, ~wins & ~is_tie, is_tie], -1).float()

    def on(self, worlds: Worlds, pairs: Answers, generator: Generator) -> Judged:
        """The pairs with their labels, and with any winner first."""
        shares = self.label(worlds, pairs, generator)
        lost = shares[..., 1:2].bool()
        in_order = Answers(*(part.flip(0).where(lost, part) for part in pairs))
        return Judged(in_order, shares[..., [1, 0, 2]].where(lost, shares))
