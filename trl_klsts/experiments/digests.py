"""Digests of what a result depends on, so that it is reused only while none of that has changed."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pyarrow as pa
import xxhash
from datasets import Dataset
from transformers.utils import cached_file

from ..data.versions import content_hash
from .saved_model import adapter_config

# Raise it when the files of a run, or the meaning of its scores, change.
_LAYOUT_VERSION = 1
_MODEL_FILES = ("*.safetensors", "*model*.bin", "config.json", "adapter_config.json")


def digest(*facts: Any) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps([_LAYOUT_VERSION, *facts], sort_keys=True).encode())


def rounded(values: Any) -> Any:
    """Computed numbers, without the last digits in which machines differ."""
    if isinstance(values, list):
        return [rounded(value) for value in values]
    return float(f"{values:.8g}") if isinstance(values, float) else values


def rows_digest(dataset: Dataset, columns: Iterable[str]) -> str:
    state = xxhash.xxh3_64()
    for table in dataset.select_columns(sorted(columns)).with_format("arrow").iter(1000):
        for name, column in zip(table.column_names, table.combine_chunks().columns, strict=True):
            cells = column.chunk(0)
            state.update(name.encode())
            if pa.types.is_list(cells.type) and pa.types.is_integer(cells.type.value_type):  # tokens: most of the data
                for part in (cells.value_lengths(), cells.flatten()):
                    state.update(part.to_numpy(zero_copy_only=False).tobytes())
            else:
                state.update(repr(cells.to_pylist()).encode())
    return state.hexdigest()


def model_digest(name: str, revision: str | None, base_revision: str | None = None) -> str:
    """Of a folder's weights, or of the commit that a name on the Hub stands for today."""
    adapter = adapter_config(name, revision)
    if Path(name).is_dir():
        own = content_hash(sorted(path for pattern in _MODEL_FILES for path in Path(name).glob(pattern)))
    else:
        own = Path(
            cached_file(name, "adapter_config.json" if adapter else "config.json", revision=revision)
        ).parent.name
    return digest(own, adapter and model_digest(adapter.base_model_name_or_path, base_revision or adapter.revision))
