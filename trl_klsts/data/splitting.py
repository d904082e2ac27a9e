"""Holding out pairs for evaluation, so that no prompt is on both sides."""

from hashlib import blake2b
from math import ceil
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from ..notices import notice
from .pair import Pair, text_key
from .questions import Questions
from .reader import RowReader, Rows, batch_rows, first_rows, plain
from .settings import DataSettings, RowSettings

_WHY_GROUPED = (
    "Nothing marks where the prompts end, so pairs that begin alike stay together. "
    "Put the questions in a `prompt` column to split by them exactly."
)


def checked_size(test_size: Any) -> float:
    """A share below 1, or a whole number of pairs. The command line gives both as floats."""
    if type(test_size) in (int, float) and test_size > 0 and (test_size < 1 or float(test_size).is_integer()):
        return test_size if test_size < 1 else int(test_size)
    raise ValueError(f"`test_split_size` must be a share between 0 and 1 or a number of pairs, not {test_size!r}.")


def split_by_prompt(
    dataset: Rows, test_size: float, seed: int = 42, settings: RowSettings | None = None, name: str = "the data set"
) -> tuple[Rows, Rows]:
    """Training and evaluation rows, in their old order. Whole prompts are held out, as near `test_size` as they allow.

    `settings`, such as a `PPPOConfig`, is needed only where its `dataset_columns` says where the prompt is.
    """
    test_size = checked_size(test_size)
    dataset = plain(dataset, name)
    sample = first_rows(dataset, name)
    reader = RowReader.find(sample, settings or DataSettings(), name)
    if isinstance(dataset, IterableDataset):
        return _split_stream(dataset, reader, reader.read(sample, range(len(sample)))[0], test_size, seed)
    is_held_out = _held_out_rows(dataset, reader, test_size, seed)
    return dataset.select(np.flatnonzero(~is_held_out)), dataset.select(np.flatnonzero(is_held_out))


def require_rows_left(test_size: float, rows: int, name: str) -> None:
    if test_size >= rows:
        raise ValueError(f"`test_split_size` is {test_size:,}, which leaves none of the {rows:,} pairs in {name}.")


def _held_out_rows(dataset: Dataset, reader: RowReader, test_size: float, seed: int) -> np.ndarray:
    require_rows_left(test_size, len(dataset), reader.name)
    wanted = test_size * len(dataset) if test_size < 1 else test_size
    found = ((pair.prompt_key(), pair.prompt_end_is_guessed) for pair in reader.pairs(dataset))
    keys, are_guessed = np.fromiter(found, (np.int64, 2), len(dataset)).T
    if is_guessed := bool(are_guessed.any()):
        questions = Questions(pair.question for pair in reader.pairs(dataset) if pair.is_text)
        keys = np.fromiter((_group_key(pair, questions) for pair in reader.pairs(dataset)), np.int64, len(dataset))
    groups, sizes = np.unique(keys, return_counts=True)
    if len(groups) < 2:
        raise _nothing_to_hold_out(reader.name, is_guessed)
    order = np.random.default_rng(seed).permutation(len(groups))
    if is_guessed:
        # A group can hold most of the data, so those that are larger than the wanted size come last.
        order = order[np.argsort(sizes[order].clip(min=ceil(wanted)), kind="stable")]
    count = 1 + np.abs(np.cumsum(sizes[order[:-1]]) - wanted).argmin()
    held_out = sizes[order[:count]].sum()
    if is_guessed and not wanted / 2 <= held_out <= 2 * ceil(wanted):
        notice(f"{held_out:,} pairs of {reader.name} are held out in place of {ceil(wanted):,}. {_WHY_GROUPED}")
    return np.isin(keys, groups[order[:count]])


def _split_stream(
    dataset: IterableDataset, reader: RowReader, first_pairs: list[Pair], share: float, seed: int
) -> tuple[Rows, Rows]:
    if share >= 1:
        raise ValueError(f"A stream has no length, so `test_split_size` must be a share below 1, not {share}.")
    is_guessed = any(pair.prompt_end_is_guessed for pair in first_pairs)
    questions = Questions(pair.question for pair in first_pairs if is_guessed and pair.is_text)
    if is_guessed and len({_group_key(pair, questions) for pair in first_pairs}) < 2:
        raise _nothing_to_hold_out(f"the first {len(first_pairs):,} rows of {reader.name}", is_guessed)

    def side(batch: dict[str, list[Any]], indices: list[int], held_out: bool) -> list[bool]:
        pairs = reader.read(batch_rows(batch), indices)[0]
        keys = (_group_key(p, questions) if is_guessed or p.prompt_end_is_guessed else p.prompt_key() for p in pairs)
        draws = (blake2b(f"{seed} {key}".encode(), digest_size=8).digest() for key in keys)
        return [(int.from_bytes(draw) < share * 2**64) == held_out for draw in draws]

    train, test = (
        dataset.filter(side, batched=True, with_indices=True, fn_kwargs={"held_out": held_out})
        for held_out in (False, True)
    )
    return train, test


def _group_key(pair: Pair, questions: Questions) -> int:
    """Text prompts with a known end are grouped too, as a mixed set may ask one question in both shapes."""
    return text_key(questions.group_of(pair.question)) if pair.is_text else pair.prompt_key()


def _nothing_to_hold_out(name: str, is_guessed: bool) -> ValueError:
    verb, why = ("may have", f" {_WHY_GROUPED}") if is_guessed else ("have", "")
    return ValueError(f"All pairs in {name} {verb} the same prompt, so none can be held out for evaluation.{why}")
