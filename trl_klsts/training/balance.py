"""Sharing out the pairs of one optimizer step among ranks and passes."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..scoring.trie import memory_cost
from .batches import Pair, rows_of

# Pairs that have to stay together: one pair, or a whole micro-batch under a loss that couples its pairs.
Unit = list[Pair]


def share_out(units: Sequence[Unit], ranks: int, most_passes: int, budget: float) -> list[list[Unit]] | None:
    """The fewest rounds of one evenly filled pass a rank in which no pass costs more than `budget`, or None.

    Pass i belongs to rank i % ranks. Units with the same prompt stay together where they fit.
    """
    total = _cost(units)
    by_prompt = defaultdict(list)
    for unit in units:
        row = unit[0].chosen
        by_prompt[row.tokens[: row.start].tobytes()].append(unit)
    limit = budget if ranks == 1 else min(budget, total / ranks)
    bundles = [bundle for same in by_prompt.values() for bundle in _split(same, limit)]
    bundles.sort(key=lambda bundle: -bundle[0])
    for rounds in range(max(math.ceil(total / budget / ranks), 1), most_passes + 1):
        passes: list[list[Unit]] = [[] for _ in range(rounds * ranks)]
        loads = [0.0] * len(passes)
        for cost, bundle in bundles:
            lightest = loads.index(min(loads))
            passes[lightest] += bundle
            loads[lightest] += cost
        # A load overcounts what its bundles share with each other. One unit alone needs no more than it did padded.
        if all(
            load <= budget or len(held) == 1 or _cost(held) <= budget for load, held in zip(loads, passes, strict=True)
        ):
            return sorted(
                passes, key=lambda held: -_cost(held) if held else 0
            )  # like with like, as ranks wait for each other
    return None


def _cost(units: Sequence[Unit]) -> float:
    return memory_cost(rows_of([pair for unit in units for pair in unit]))


def _split(units: list[Unit], limit: float) -> Iterator[tuple[float, list[Unit]]]:
    if (cost := _cost(units)) <= limit or len(units) == 1:
        yield cost, units
    else:
        yield from _split(units[: len(units) // 2], limit)
        yield from _split(units[len(units) // 2 :], limit)
