"""Reads a data set's rows as pairs with their labels, margins and weights. Needs no tokenizer."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeAlias

import pyarrow as pa
from datasets import Dataset, Features, IterableDataset

from .cells import CellError, Row
from .columns import IMAGE_COLUMNS, require_column
from .labels import Labels, read_number
from .layout import Layout, columns_of, find_layout
from .pair import Pair
from .settings import RowSettings, as_dict, as_names
from .shapes import read_pair

Rows: TypeAlias = Dataset | IterableDataset
SAMPLE_SIZE = 1000
LABEL_TYPES = {"label_shares": pa.list_(pa.float64()), "pair_margin": pa.float64(), "pair_weight": pa.float64()}


def plain(dataset: Rows, name: str = "the data set") -> Rows:
    """The same rows as Python values."""
    if not isinstance(dataset, Dataset | IterableDataset):
        raise TypeError(f"{name} must be a `datasets.Dataset` or `IterableDataset`, not a {type(dataset).__name__}.")
    if isinstance(dataset, Dataset) and dataset.format["type"] == "custom":
        # A transform runs only when rows are fetched, so it has to be written into the table.
        dataset = dataset.map(dict, batched=True, load_from_cache_file=False)
    return dataset.with_format(None)


def first_rows(dataset: Rows, name: str) -> list[Row]:
    if isinstance(dataset, Dataset):
        # Leave images and audio undecoded: only their column names matter here.
        head = dataset.with_format("arrow")[:SAMPLE_SIZE]
        media = [column for column in (*IMAGE_COLUMNS, "audio", "video") if column in head.column_names]
        sample = [row | dict.fromkeys(media) for row in table_rows(head.drop_columns(media), dataset.features)]
    else:
        sample = list(islice(dataset, SAMPLE_SIZE))
    if not sample:
        raise ValueError(f"There are no rows in {name}.")
    return sample


def batch_rows(batch: dict[str, list[Any]]) -> list[Row]:
    return [dict(zip(batch, cells, strict=True)) for cells in zip(*batch.values(), strict=True)]


def table_rows(table: pa.Table, features: Features) -> list[Row]:
    return batch_rows(features.decode_batch(table.to_pydict()))


@dataclass(frozen=True)
class RowReader:
    name: str
    layout: Layout
    labels: Labels | None
    margin_column: str | None
    weight_column: str | None

    @classmethod
    def find(cls, sample: list[Row], settings: RowSettings, name: str) -> "RowReader":
        layout = find_layout(sample, as_dict("dataset_columns", settings.dataset_columns), name)
        columns = columns_of(sample)

        def named(key: str) -> list[str]:
            return [require_column(column, columns, name, key) for column in as_names(key, getattr(settings, key))]

        labels = None
        if label_columns := named("label_column"):
            labels = Labels.find(label_columns, as_dict("label_mapping", settings.label_mapping), sample)
        margin, weight = (next(iter(named(key)), None) for key in ("margin_column", "weight_column"))
        return cls(name, layout, labels, margin, weight)

    @property
    def columns(self) -> list[str]:
        names = [*self.layout.columns, *(self.labels.columns if self.labels else ())]
        return [name for name in dict.fromkeys([*names, self.margin_column, self.weight_column]) if name is not None]

    def read(self, rows: Iterable[Row], indices: Sequence[int]) -> tuple[list[Pair], dict[str, list[Any]]]:
        """The pairs, and those of the `LABEL_TYPES` columns that the settings ask for."""
        pairs = []
        added: dict[str, list[Any]] = {column: [] for column in LABEL_TYPES}
        for index, row in zip(indices, rows, strict=True):
            try:
                pairs.append(read_pair(row, self.layout))
                if self.labels:
                    added["label_shares"].append(list(self.labels.shares(row)))
                if self.margin_column:
                    added["pair_margin"].append(read_number(row, self.margin_column))
                if self.weight_column:
                    added["pair_weight"].append(read_number(row, self.weight_column, least=0))
            except CellError as error:
                raise error.at(self.name, index) from None
        return pairs, {column: cells for column, cells in added.items() if cells}

    def read_table(
        self, table: pa.Table, features: Features, indices: Sequence[int]
    ) -> tuple[list[Pair], dict[str, list[Any]]]:
        return self.read(table_rows(table.select(self.columns), features), indices)

    def pairs(self, dataset: Dataset) -> Iterator[Pair]:
        start = 0
        for table in dataset.with_format("arrow").iter(SAMPLE_SIZE):
            yield from self.read_table(table, dataset.features, range(start, start + len(table)))[0]
            start += len(table)
