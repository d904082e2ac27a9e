"""Holding out pairs for evaluation, so that no prompt is on both sides."""

from hashlib import blake2b
from typing import Any

import numpy as np
from datasets import Dataset, IterableDataset

from ..notices import notice
from .reader import RowReader, Rows, batch_rows, first_rows, plain
from .settings import DataSettings, RowSettings


def checked_size(test_size: Any, key: str = "test_split_size") -> float:
    """A share below 1, or a whole number of pairs. The command line gives both as floats."""
    if type(test_size) in (int, float) and test_size > 0 and (test_size < 1 or float(test_size).is_integer()):
        return test_size if test_size < 1 else int(test_size)
    raise ValueError(f"`{key}` must be a share between 0 and 1 or a number of pairs, not {test_size!r}.")


def split_by_prompt(
    dataset: Rows, test_size: float, seed: int = 42, settings: RowSettings | None = None, name: str = "the data set"
) -> tuple[Rows, Rows]:
    """Training and evaluation rows, in their old order. Whole prompts are held out, as near `test_size` as they allow.

    `settings`, such as a `PPPOConfig`, is needed only where its `dataset_columns` says where the prompt is.
    """
    test_size = checked_size(test_size)
    dataset = plain(dataset)
    sample = first_rows(dataset, name)
    reader = RowReader.find(sample, settings or DataSettings(), name)
    if any(pair.prompt_end_is_guessed for pair in reader.read(sample, range(len(sample)))[0]):
        notice(
            f"Nothing marks where the prompts in {name} end. Where both answers open alike, pairs on one question "
            "can land on both sides of the split, unseen by the audit. A `prompt` column makes the split exact."
        )
    if isinstance(dataset, IterableDataset):
        return _split_stream(dataset, reader, test_size, seed)
    is_held_out = _held_out_rows(dataset, reader, test_size, seed)
    return dataset.select(np.flatnonzero(~is_held_out)), dataset.select(np.flatnonzero(is_held_out))


def require_rows_left(test_size: float, rows: int, name: str) -> None:
    if test_size >= rows:
        raise ValueError(f"`test_split_size` is {test_size:,}, which leaves none of the {rows:,} pairs in {name}.")


def _held_out_rows(dataset: Dataset, reader: RowReader, test_size: float, seed: int) -> np.ndarray:
    require_rows_left(test_size, len(dataset), reader.name)
    keys = np.fromiter((pair.prompt_key() for pair in reader.pairs(dataset)), np.int64, len(dataset))
    prompts, sizes = np.unique(keys, return_counts=True)
    if len(prompts) < 2:
        raise ValueError(f"All pairs in {reader.name} have the same prompt, so none can be held out for evaluation.")
    order = np.random.default_rng(seed).permutation(len(prompts))
    wanted = test_size * len(dataset) if test_size < 1 else test_size
    count = 1 + np.abs(np.cumsum(sizes[order[:-1]]) - wanted).argmin()
    return np.isin(keys, prompts[order[:count]])


def _split_stream(dataset: IterableDataset, reader: RowReader, share: float, seed: int) -> tuple[Rows, Rows]:
    if share >= 1:
        raise ValueError(f"A stream has no length, so `test_split_size` must be a share below 1, not {share}.")

    def side(batch: dict[str, list[Any]], indices: list[int], held_out: bool) -> list[bool]:
        pairs = reader.read(batch_rows(batch), indices)[0]
        draws = (blake2b(f"{seed} {pair.prompt_key()}".encode(), digest_size=8).digest() for pair in pairs)
        return [(int.from_bytes(draw) < share * 2**64) == held_out for draw in draws]

    train, test = (
        dataset.filter(side, batched=True, with_indices=True, fn_kwargs={"held_out": held_out})
        for held_out in (False, True)
    )
    return train, test
