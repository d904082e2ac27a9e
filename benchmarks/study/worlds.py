"""Small worlds in which the true quality of every answer is known.

A policy answers one prompt, and is a table of logits: (worlds, previous token, next token). The worlds are independent
draws, stacked only so that they train at once.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

TOKENS, LONGEST = 13, 24
# Ends an answer, and stands for the previous token at its start.
END = 0
_END_PROBABILITY = 1 / 7


class Answers(NamedTuple):
    """Both are (..., LONGEST). `cells` says where in a flattened policy each token's logit is."""

    cells: Tensor
    mask: Tensor

    @property
    def lengths(self) -> Tensor:
        return self.mask.sum(-1)

    def log_probs(self, policy: Tensor) -> Tensor:
        return policy.log_softmax(-1).take(self.cells) * self.mask


@dataclass(frozen=True)
class Worlds:
    """An answer's quality is the sum of its tokens' `values`, or with `averaged` their mean."""

    reference: Tensor
    values: Tensor
    averaged: bool

    @classmethod
    def draw(cls, count: int, averaged: bool, generator: Generator) -> "Worlds":
        """Under the reference, quality has mean 0 at every length, and a standard deviation of 1."""
        logits, values = torch.randn(2, count, TOKENS, TOKENS, generator=generator)
        logits[..., END] = -math.inf
        words = logits.softmax(-1)
        values -= (words * values).sum(-1, keepdim=True)
        values[..., END] = 0
        reference = (words * (1 - _END_PROBABILITY)).log()
        reference[..., END] = math.log(_END_PROBABILITY)
        reference[..., END, END] = -30.0  # no empty answers
        unscaled = cls(reference, values, averaged)
        spread = unscaled.quality(sample(reference, 4000, generator)).std(-1)
        return cls(reference, values / spread[:, None, None], averaged)

    def quality(self, answers: Answers) -> Tensor:
        total = (self.values.take(answers.cells) * answers.mask).sum(-1)
        return total / answers.lengths if self.averaged else total

    def pairs(self, count: int, generator: Generator) -> Answers:
        """(2, worlds, count, LONGEST): two of the reference's answers for each pair."""
        sides = [sample(self.reference, count, generator) for _ in range(2)]
        return Answers(*map(torch.stack, zip(*sides, strict=True)))


def sample(policy: Tensor, count: int, generator: Generator) -> Answers:
    """(worlds, count, LONGEST). An answer that reaches the limit is cut there."""
    worlds = len(policy)
    cumulative = policy.softmax(-1).cumsum(-1).view(-1, TOKENS)
    first_row = torch.arange(worlds)[:, None] * TOKENS
    token, is_open = torch.full((worlds, count), END), torch.ones(worlds, count, dtype=torch.bool)
    cells, mask = [], []
    for _ in range(LONGEST):
        row = first_row + token
        draws = torch.rand(worlds, count, 1, generator=generator)
        token = torch.searchsorted(cumulative[row], draws, right=True)[..., 0].clamp(max=TOKENS - 1)
        cells.append(row * TOKENS + token)
        mask.append(is_open)
        is_open = is_open & (token != END)
    return Answers(torch.stack(cells, -1), torch.stack(mask, -1))


def divergence(policy: Tensor, reference: Tensor) -> Tensor:
    """Each world's exact KL divergence of whole answers from the reference's, in nats."""
    log_p = policy.log_softmax(-1)
    p = log_p.exp()
    at_state = (p * (log_p - reference.log_softmax(-1))).sum(-1)
    reach, total = torch.zeros_like(at_state), torch.zeros(len(policy))
    reach[..., END] = 1
    for _ in range(LONGEST):
        total += (reach * at_state).sum(-1)
        reach = (reach[..., None] * p).sum(-2)
        reach[..., END] = 0
    return total


def at_divergence(policy: Tensor, reference: Tensor, nats: float) -> Tensor:
    """`policy` with its change from the reference scaled to this divergence, since going further buys quality too."""

    def scaled(log_factors: Tensor) -> Tensor:
        return reference + log_factors.exp()[:, None, None] * (policy - reference)

    low, high = torch.full((len(policy),), -8.0), torch.full((len(policy),), 8.0)
    for _ in range(24):
        middle = (low + high) / 2
        too_far = divergence(scaled(middle), reference) > nats
        low, high = low.where(too_far, middle), middle.where(too_far, high)
    return scaled(low)
