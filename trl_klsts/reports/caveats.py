"""What a reader must know before believing a report's tables."""

from collections.abc import Iterator

from .intervals import LEAST_PROMPTS
from .report import UNTRAINED, Report
from .tables import UNLIKE_MARK


def caveats(report: Report) -> Iterator[str]:
    trained = [result for result in report.results if result.name != UNTRAINED]
    for result in trained:
        if failed := [run for run in result.runs if run.error is not None]:
            seeds = ", ".join(str(run.seed) for run in failed)
            yield f"{result.name} failed with seed {seeds}, which no figure includes. {failed[0].error}"
    yield from report.notes
    if max(len(result.finished) for result in trained) > 1:
        yield "Figures are means over seeds. Their 95% intervals hold the noise of both prompts and seeds."
    else:
        yield (
            "The 95% intervals hold the noise of the held-out prompts only. Training with another seed adds its own, "
            "so a small difference may not repeat."
        )
    estimates = [found for result in trained for by_name in result.figures.values() for found in by_name.values()]
    if any(found.low is None for found in estimates):
        yield f"A figure that rests on fewer than {LEAST_PROMPTS} prompts gets no interval and no verdict."
    gaps = [gap for result in trained for by_name in result.differences.values() for gap in by_name.values()]
    if any(not gap.like_for_like for gap in gaps):
        yield (
            f"Differences marked {UNLIKE_MARK} are not like for like. A reference-free reward includes what the "
            "untrained model already preferred; a reward against a reference starts from 0. Log-ratio and likelihood "
            "accuracy judge both kinds by one rule."
        )
    if any(not gap.within_noise for gap in gaps):
        yield "Each difference is judged alone, so about 1 in 20 of those that are truly 0 falls outside the noise."
    if len({result.group for result in trained}) < len(trained):
        yield "The best point of a grid is flattered by the set that chose it. Confirm it on another."
    if uncalibrated := [result.name for result in trained if result.finished and not result.finished[0].reliability]:
        yield f"Calibration is undefined where z stands for no known probability: {', '.join(uncalibrated)}."
