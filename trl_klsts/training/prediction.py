"""Each pair's own figures, in the order of its data set."""

from dataclasses import dataclass, field
from typing import Self

import torch
from accelerate.utils import gather_object
from torch import Tensor

from ..objectives import Objective, build_objective
from ..objectives.numerics import precise
from .batch_loss import BatchLoss
from .batches import INDEX_COLUMN
from .loss_plan import LossPlan
from .scored_pairs import ScoredPairs

# TRL's losses whose z is a Bradley-Terry log-odds.
_LOGISTIC = ("sigmoid", "robust", "udpo")


@dataclass(frozen=True)
class PairScores:
    """One row a pair. Where there are two columns, they are the chosen and the rejected completion.

    A pair that was dropped for its long prompt is NaN throughout, as is `ref_logps` without a reference.
    """

    z: Tensor
    rewards: Tensor
    logps: Tensor
    ref_logps: Tensor
    lengths: Tensor
    plan: LossPlan = field(repr=False)

    @classmethod
    def from_rows(cls, rows: list[Tensor], count: int, plan: LossPlan) -> Self:
        """Put together what `score_rows` gave on each rank. All ranks must call this."""
        found = torch.cat(gather_object([block.cpu() for block in rows]))
        table = torch.full((count, found.shape[1] - 1), torch.nan, dtype=found.dtype)
        table[found[:, 0].long()] = found[:, 1:]
        rewards, logps, ref_logps, lengths = table[:, 1:].split(2, 1)
        return cls(table[:, 0], rewards, logps, ref_logps, lengths, plan)

    @property
    def probabilities(self) -> Tensor:
        """P(chosen wins), P(rejected wins) and P(tie) for each pair."""
        return self._objective().probabilities(self.z)

    def _objective(self) -> Objective:
        lead = self.plan.lead
        if lead.objective is None and (lead.name not in _LOGISTIC or "f_divergence_type" in self.plan.options):
            raise ValueError(
                f"The rewards that TRL logs for {self.plan} rank completions but stand for no probability."
            )
        return lead.objective or build_objective()


def score_rows(pairs: ScoredPairs, result: BatchLoss) -> Tensor:
    """The pairs' row numbers, and then the columns of `PairScores`."""
    logps = pairs.logps.sum(1)
    ref_logps = torch.full_like(logps, torch.nan) if pairs.ref_logps is None else pairs.ref_logps.sum(1)
    by_side = [side for values in (result.rewards, logps, ref_logps, pairs.mask.sum(1)) for side in values.chunk(2)]
    return torch.stack([precise(column) for column in (pairs.columns[INDEX_COLUMN], result.z, *by_side)], 1)
