"""A report's figures as cells of text, for the terminal and the page alike."""

from collections.abc import Iterator
from typing import NamedTuple

from .figures import FIGURES
from .intervals import Difference, Estimate
from .report import UNTRAINED, HeldOut, Report
from .results import Result

SECTIONS = {
    "Accuracy": ("accuracy", "ratio_accuracy", "likelihood_accuracy"),
    "Calibration": ("calibration_error", "brier", "log_likelihood"),
    "Ties": ("three_way_log_likelihood", "predicted_ties"),
    "Length bias": ("shorter_won_accuracy", "longer_won_accuracy", "length_correlation"),
    "Change in log-probability": ("chosen_logp_change", "rejected_logp_change", "chosen_fell"),
}
UNDEFINED = "-"
UNLIKE_MARK = "*"


class Cell(NamedTuple):
    value: str
    interval: str = ""
    verdict: str = ""


class Table(NamedTuple):
    """`rows` has each result's label, its figures, and its differences from the baseline if it has any."""

    title: str
    figures: list[str]
    rows: list[tuple[str, list[Cell], list[Cell]]]


def tables(report: Report, held_out: str) -> Iterator[Table]:
    for title, names in SECTIONS.items():
        figures = [name for name in names if any(name in result.figures[held_out] for result in report.results)]
        rows = []
        for result in report.results:
            values, gaps = result.figures[held_out], result.differences[held_out]
            # The first table lists everyone, so that a failure shows.
            if title == "Accuracy" or (result.name != UNTRAINED and values.keys() & figures):
                differences = [_cell(name, gaps.get(name)) for name in figures] if gaps.keys() & figures else []
                rows.append((_label(result), [_cell(name, values.get(name)) for name in figures], differences))
        if figures and rows:
            yield Table(title, figures, rows)


def describe(held_out: HeldOut) -> str:
    facts = [f"{held_out.pairs:,} pairs on {held_out.prompts:,} prompts"]
    if held_out.decisive < held_out.pairs:
        facts.append(f"{held_out.decisive:,} are decisive")
    if held_out.tie_share:
        facts.append(f"{held_out.tie_share:.1%} of the votes are ties")
    if held_out.longer_wins is not None:
        facts.append(f"the longer answer wins {held_out.longer_wins:.0%}")
    if held_out.dropped:
        facts.append(f"{held_out.dropped:,} more were dropped for a long prompt")
    return "; ".join(facts) + "."


def _label(result: Result) -> str:
    if not result.finished:
        return f"{result.name} (failed)"
    lost_some = len(result.finished) < len(result.runs)
    return f"{result.name} ({len(result.finished)} of {len(result.runs)} seeds)" if lost_some else result.name


def _cell(name: str, found: Estimate | None) -> Cell:
    if found is None:
        return Cell(UNDEFINED)
    figure, sign = FIGURES[name], "+" if isinstance(found, Difference) else ""

    def number(value: float) -> str:
        return f"{100 * value:{sign}z.1f}" if figure.is_share else f"{value:{sign}z.{3 if abs(value) < 10 else 1}f}"

    interval = "" if found.low is None or found.high is None else f"[{number(found.low)}, {number(found.high)}]"
    if not isinstance(found, Difference):
        return Cell(number(found.value) + "%" * figure.is_share, interval)
    return Cell(number(found.value) + UNLIKE_MARK * (not found.like_for_like), interval, _verdict(name, found))


def _verdict(name: str, gap: Difference) -> str:
    if gap.within_noise:
        return "within noise" if gap.low is not None else "too few prompts"
    if not (FIGURES[name].better and gap.like_for_like):
        return "higher" if gap.value > 0 else "lower"
    return "better" if gap.value * FIGURES[name].better > 0 else "worse"
