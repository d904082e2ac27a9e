"""One source of pairs: a local file, a folder or a data set on the Hub."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import ReadInstruction, concatenate_datasets, load_dataset, load_dataset_builder, load_from_disk

from ..notices import notice
from ..spelling import did_you_mean
from .columns import listed
from .files import FORMATS, TEXT_FORMATS, load_files
from .reader import Rows
from .text_files import format_of

_METADATA_FILES = ("config.json", "dataset_dict.json", "dataset_info.json", "dataset_infos.json", "state.json")
_MOST_FILES_NAMED = 10


def _holds_rows(path: Path) -> bool:
    return format_of(path) in FORMATS


def _mention_unread_files(folder: Path, picked: list[str]) -> None:
    read = {Path(name).resolve() for name in picked}
    found = (file for file in folder.rglob("*") if _holds_rows(file) and file.is_file() and file.resolve() not in read)
    unread = [
        str(file)
        for file in sorted(file.relative_to(folder) for file in found)
        if file.name not in _METADATA_FILES and not any(part.startswith((".", "__")) for part in file.parts)
    ]
    if unread:
        more = f" and {len(unread) - _MOST_FILES_NAMED:,} more" if len(unread) > _MOST_FILES_NAMED else ""
        notice(
            f"These files in {folder} are not read: {listed(unread[:_MOST_FILES_NAMED])}{more}. "
            "To read them, give all files one format and put 'train' or 'test' in each name."
        )


@dataclass
class Source:
    path: str
    config: str | None = None
    streaming: bool = False
    dataset_columns: dict[str, Any] = field(default_factory=dict)
    data_dir: str | None = None
    data_files: Any = None

    @property
    def is_file(self) -> bool:
        path = Path(self.path).expanduser()
        # A name such as "data/pairs.jsonl" is a mistyped path far more often than a Hub id.
        return path.is_file() or (_holds_rows(path) and not path.is_dir())

    @cached_property
    def splits(self) -> dict[str, Any]:
        """Each split's rows, or the local files that hold them."""
        path = Path(self.path).expanduser()
        # What `save_to_disk` writes: one split, or a folder for each.
        saved = {state.parent.name: state.parent for state in sorted(path.glob("*/state.json"))}
        if (path / "state.json").is_file():
            saved = {"train": path}
        elif saved and not (path / "dataset_dict.json").is_file() and any(map(_holds_rows, path.iterdir())):
            saved = {}
        if (self.is_file or saved) and self.config not in (None, "default"):
            raise ValueError(f"{self.path} has no configurations, so {self.config!r} cannot be chosen from it.")
        if self.is_file:
            return {"train": [path]}
        if saved:
            splits = {name: load_from_disk(str(folder)) for name, folder in saved.items()}
            return {name: rows.to_iterable_dataset() if self.streaming else rows for name, rows in splits.items()}
        if not path.exists() and (path.is_absolute() or self.path.startswith(".") or self.path.count("/") > 1):
            raise FileNotFoundError(f"There is no file or folder {self.path!r}.")
        location = {"name": self.config, "data_dir": self.data_dir, "data_files": self.data_files}
        if path.is_dir() or self.path in ("json", "csv"):
            files = load_dataset_builder(str(path), **location).config.data_files or {}
            names = [name for split in files.values() for name in split]
            if path.is_dir() and not any(location.values()):
                _mention_unread_files(path, names)
            if names and all(os.path.isfile(name) and format_of(Path(name)) in TEXT_FORMATS for name in names):
                return {str(split): list(map(Path, names)) for split, names in files.items()}
        return dict(load_dataset(str(path) if path.is_dir() else self.path, **location, streaming=self.streaming))

    def load(self, split: str) -> Rows:
        """The rows of `split`, which may slice and join as in "train[:10%]+test". A file is its only split."""
        parts = [part.strip().partition("[") for part in split.split("+")]
        if self.is_file and len({name for name, _, _ in parts}) > 1:
            raise ValueError(
                f"The file {self.path} is a single split, so {split!r} would repeat its rows. Use 'train'."
            )
        loaded = [self._sliced(name, bracket + rest) for name, bracket, rest in parts]
        rows = loaded[0] if len(loaded) == 1 else concatenate_datasets(loaded)
        if not self.streaming and not len(rows):
            raise ValueError(f"There are no rows in the split {split!r} of {self.path}.")
        return rows

    def _sliced(self, name: str, bounds: str) -> Rows:
        if self.is_file:
            name = "train"
        if name not in self.splits:
            raise ValueError(
                f"{self.path} has no split {name!r}.{did_you_mean(name, self.splits)} It has {listed(self.splits)}."
            )
        rows = self.splits[name]
        if isinstance(rows, list):
            rows = load_files(rows, self.dataset_columns, self.streaming)
        if not bounds:
            return rows
        if self.streaming:
            raise ValueError(f"The split {name + bounds!r} of {self.path} cannot be sliced while streaming.")
        (span,) = ReadInstruction.from_spec(name + bounds).to_absolute({name: len(rows)})
        return rows.select(range(span.from_, span.to))
