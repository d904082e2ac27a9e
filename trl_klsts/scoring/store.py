"""The reference cache on disk: a folder of safetensors files that are written once and never changed.

Renaming a finished file into place is atomic even on a network file system, so a kill leaves nothing half-written
and concurrent runs need no lock.
"""

import os
import uuid
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ..atomic import write_atomically
from ..notices import notice
from .rows import Row

FORMAT_VERSION = 1
_ENTRY = np.dtype([("key", "S16"), ("file", "i4"), ("start", "i8"), ("stop", "i8"), ("checksum", "u4")])


def cache_folder(root: str | None, fingerprint: str) -> Path:
    hf_home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    base = root or os.environ.get("TRL_KLSTS_CACHE") or Path(hf_home, "trl_klsts")
    return Path(base).expanduser() / f"reference-v{FORMAT_VERSION}" / fingerprint


def key_of(row: Row) -> bytes:
    return xxhash.xxh3_128_digest(np.r_[row.scored.start, row.tokens].astype("<i4"))


class ScoreStore:
    """Per-token float32 scores by row key. Without a folder they stay in memory."""

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder
        self.writable = folder is not None
        self._unsaved: dict[bytes, np.ndarray] = {}
        self._seen: set[str] = set()
        self._files: list[Any] = []
        self._index = np.empty(0, _ENTRY)
        self._keys = self._index["key"]
        self.refresh()

    def get(self, key: bytes) -> np.ndarray | None:
        return self._unsaved[key] if key in self._unsaved else self._read(key)

    def add(self, key: bytes, scores: np.ndarray) -> None:
        self._unsaved[key] = scores.astype(np.float32)

    def save(self) -> None:
        """Write what no other process has written. If the disk refuses, the scores stay in memory."""
        self.refresh()
        self._unsaved = {key: scores for key, scores in self._unsaved.items() if self._read(key) is None}
        entries = {key: scores for key, scores in self._unsaved.items() if np.isfinite(scores).all()}
        if self.folder is None or not self.writable or not entries:
            return
        content: dict[str, np.ndarray] = {
            "keys": np.frombuffer(b"".join(entries), np.uint8).reshape(-1, 16),
            "offsets": np.cumsum([0, *map(len, entries.values())], dtype=np.int64),
            "checksums": np.array([_checksum(*entry) for entry in entries.items()], np.uint32),
            "scores": np.concatenate(list(entries.values())),
        }
        path = self.folder / f"{uuid.uuid4().hex}.safetensors"
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_atomically(path, save(content, {"format_version": str(FORMAT_VERSION)}))
        except OSError as error:
            self.writable = False
            notice(f"The reference cache cannot be written ({error}). Training goes on without it.")
            return
        self.refresh()
        self._unsaved = {key: scores for key, scores in self._unsaved.items() if self._read(key) is None}

    def refresh(self) -> None:
        """Take in the files that have appeared. They are memory-mapped, so deleting them harms no running job."""
        if self.folder is None or not os.path.isdir(self.folder):
            return
        found = []
        for path in self.folder.glob("*.safetensors"):
            if path.name not in self._seen:
                self._seen.add(path.name)
                # A damaged file is passed over, and its scores are computed again.
                with suppress(OSError, SafetensorError, TypeError, ValueError):
                    found.append(self._open(path))
        if found:
            index = np.concatenate([self._index, *found])
            self._index = index[index["key"].argsort(kind="stable")]
            self._keys = np.ascontiguousarray(self._index["key"])

    def _open(self, path: Path) -> np.ndarray:
        file = safe_open(path, "numpy")
        offsets = file.get_tensor("offsets")
        entries = np.empty(len(offsets) - 1, _ENTRY)
        entries["key"] = file.get_tensor("keys").view("S16")[:, 0]
        entries["file"], entries["start"], entries["stop"] = len(self._files), offsets[:-1], offsets[1:]
        entries["checksum"] = file.get_tensor("checksums")
        self._files.append(file.get_slice("scores"))
        return entries

    def _read(self, key: bytes) -> np.ndarray | None:
        copies = self._index[self._keys.searchsorted(key) : self._keys.searchsorted(key, "right")]
        for _, file, start, stop, checksum in copies.tolist():
            with suppress(SafetensorError, OverflowError):
                scores = self._files[file][start:stop] if start < stop else np.empty(0, np.float32)
                if _checksum(key, scores) == checksum:
                    return scores
        return None


def _checksum(key: bytes, scores: np.ndarray) -> int:
    return xxhash.xxh32_intdigest(key + scores.tobytes())
