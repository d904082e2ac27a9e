"""Parquet files, which carry their own types and so go straight to `datasets`."""

import glob
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from .reader import Rows
from .text_files import open_bytes
from .versions import content_hash


def load_parquet(paths: Sequence[Path], streaming: bool) -> Rows:
    files = [_loadable(path) for path in paths]
    for path, file in zip(paths, files, strict=True):
        try:
            is_empty = not pq.read_metadata(file).num_rows
        except (pa.ArrowInvalid, OSError) as error:
            raise ValueError(f"{path} is not a whole Parquet file: {error}") from None
        if is_empty:
            raise ValueError(f"There are no rows in {path}.")
    name = None if streaming else content_hash(paths)
    return datasets.Dataset.from_parquet(files, streaming=streaming, config_name=name)


def _loadable(path: Path) -> str:
    """`datasets` unpacks no Parquet file and takes every path for a pattern, so some files need a copy in its cache."""
    name = str(path.absolute())
    if path.suffix == ".parquet" and glob.escape(name) == name:
        return name
    copy = Path(datasets.config.HF_DATASETS_CACHE, "trl_klsts", f"{content_hash([path])}.parquet")
    if not copy.exists():
        copy.parent.mkdir(parents=True, exist_ok=True)
        partial = copy.with_suffix(f".{os.getpid()}")
        with open_bytes(path) as source, partial.open("wb") as target:
            shutil.copyfileobj(source, target)
        partial.replace(copy)
    return str(copy)
