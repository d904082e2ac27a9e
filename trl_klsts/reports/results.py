"""The figures of single runs, and of one objective over its seeds."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .bootstrap import Resampled, resample
from .figures import FIGURES, reliability
from .intervals import Difference, Estimate, difference, estimate
from .pairs import Labels, Scores


@dataclass
class Run:
    """One model. `figures[held-out set][figure]` is a number; a figure that is undefined is absent."""

    seed: int | None = None
    folder: str | None = None
    recipe: str | None = None
    seconds: float | None = None
    error: str | None = None
    figures: dict[str, dict[str, float]] = field(default_factory=dict)
    reliability: dict[str, list[dict[str, float]]] = field(default_factory=dict, repr=False)
    scores: dict[str, Scores] = field(default_factory=dict, repr=False)
    resampled: dict[str, dict[str, Resampled]] = field(default_factory=dict, repr=False)

    def measure(self, held_out: str, scores: Scores, labels: Labels) -> None:
        found = self.resampled[held_out] = resample(scores, labels)
        self.figures[held_out] = {name: found[name].value for name in FIGURES if name in found}
        if scores.probabilities is not None:
            self.reliability[held_out] = reliability(scores.probabilities, labels.shares)


@dataclass
class Result:
    """One objective at one point of its grid. `group` names the entry that the grid belongs to.

    `figures` and `differences`, from the baseline, are by held-out set and then by figure, over the finished runs.
    """

    name: str
    runs: list[Run]
    group: str = ""
    objective: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    reference_free: bool = False
    figures: dict[str, dict[str, Estimate]] = field(default_factory=dict)
    differences: dict[str, dict[str, Difference]] = field(default_factory=dict)

    @property
    def finished(self) -> list[Run]:
        return [run for run in self.runs if run.error is None]

    def summarise(self, held_out: str) -> None:
        runs = [run.resampled[held_out] for run in self.finished]
        self.figures[held_out] = {
            name: estimate(figure, [run[name] for run in runs])
            for name, figure in FIGURES.items()
            if runs and all(name in run for run in runs)
        }

    def minus(self, other: "Result", held_out: str) -> Mapping[str, Difference]:
        """Paired differences, over the seeds that both finished. `other` may be of another report on these pairs."""
        pairs = [
            (ours.resampled[held_out], theirs.resampled[held_out])
            for ours in self.finished
            for theirs in other.finished
            if ours.seed == theirs.seed or None in (ours.seed, theirs.seed)
        ]
        same_kind = self.reference_free == other.reference_free
        return {
            name: difference(
                FIGURES[name], [(a[name], b[name]) for a, b in pairs], same_kind or not FIGURES[name].of_own_reward
            )
            for name in self.figures[held_out]
            if pairs and name in other.figures[held_out]
        }
