"""Several results on the same held-out sets, held against one baseline."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from ..spelling import require_known
from .figures import FIGURES
from .pairs import Labels, Scores, lead
from .results import Result, Run

UNTRAINED = "untrained"


@dataclass(frozen=True)
class HeldOut:
    """What the figures on one set rest on. `dropped` pairs did not fit in `max_length`, and are not among `pairs`."""

    pairs: int
    prompts: int
    decisive: int
    dropped: int
    tie_share: float
    longer_wins: float | None


@dataclass(repr=False)
class Report:
    """`report[name]` is one of `results`. Printing it gives the tables."""

    results: list[Result]
    baseline: str
    held_out: dict[str, HeldOut] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, results: list[Result], labels: Mapping[str, Labels], baseline: str, notes: Sequence[str] = ()) -> Self:
        """Fill in the figures of `results` from their runs' scores."""
        report = cls(results, baseline, notes=list(notes))
        runs = [run for result in results for run in result.finished]
        for name, all_labels in labels.items():
            # Models may truncate differently, and all must answer for the same pairs.
            kept = np.logical_and.reduce([run.scores[name].is_scored for run in runs])
            if not kept.any():
                raise ValueError(f"No pair of the {name} set fits in every model's `max_length`.")
            kept_labels = all_labels.select(kept)
            for run in runs:
                run.measure(name, run.scores[name].select(kept), kept_labels)
            report.held_out[name] = _describe(kept_labels, runs[0].scores[name].select(kept), len(kept))
            for result in results:
                result.summarise(name)
            for result in results:
                is_compared = result.name not in (baseline, UNTRAINED)
                result.differences[name] = dict(result.minus(report[baseline], name)) if is_compared else {}
        return report

    def __getitem__(self, name: str) -> Result:
        by_name = {result.name: result for result in self.results}
        require_known("name", name, by_name)
        return by_name[name]

    def best(self, held_out: str, figure: str = "accuracy") -> dict[str, Result]:
        """For each objective, the point of its grid that does best on one set, among those that lost no seed.

        Its figure on that set is flattered by the choice, so report the one on another.
        """
        require_known("held_out", held_out, self.held_out)
        require_known("figure", figure, [name for name, known in FIGURES.items() if known.better])
        groups: dict[str, list[Result]] = {}
        for result in self.results:
            if result.group and len(result.finished) == len(result.runs) and figure in result.figures[held_out]:
                groups.setdefault(result.group, []).append(result)
        sign = FIGURES[figure].better
        return {
            group: max(points, key=lambda point: sign * point.figures[held_out][figure].value)
            for group, points in groups.items()
        }

    def __repr__(self) -> str:
        from .text import as_text  # It reads this class.

        return as_text(self)


def untrained(start: Mapping[str, Scores], folder: str | None) -> Result:
    """The starting model as a yardstick. It has no reward of its own, and its log-ratio is 0 on every answer."""
    scores = {name: Scores(found.lengths, found.logps, found.logps) for name, found in start.items()}
    return Result(UNTRAINED, [Run(folder=folder, scores=scores)])


def _describe(labels: Labels, scores: Scores, read: int) -> HeldOut:
    longer = np.sign(lead(scores.lengths)) * labels.winner
    return HeldOut(
        pairs=len(longer),
        prompts=len(np.unique(labels.prompts)),
        decisive=int(np.count_nonzero(labels.winner)),
        dropped=read - len(longer),
        tie_share=float(labels.shares[:, 2].mean()),
        longer_wins=float((longer[longer != 0] > 0).mean()) if longer.any() else None,
    )
