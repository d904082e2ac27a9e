"""Opening a file that may be compressed, as bytes or as text."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import pyarrow as pa


def _open_zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        # The Finder adds a folder of its own to every archive.
        members = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX")]
        if len(members) != 1:
            raise ValueError(f"{path} holds {len(members)} files. Unpack it, and name one of them or the folder.")
        return archive.open(members[0])


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: pa.input_stream(path, compression="zstd"),
    ".zip": _open_zip,
}
COMPRESSIONS = tuple(_OPENERS)


def format_of(path: Path) -> str:
    """The file's extension, in lower case and past any compression."""
    return (path.with_suffix("") if path.suffix.lower() in _OPENERS else path).suffix.lower()


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    try:
        with _OPENERS.get(path.suffix.lower(), lambda plain: plain.open("rb"))(path) as stream:
            yield stream
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise ValueError(f"{path} cannot be read: {error}") from None


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    try:
        with open_bytes(path) as stream:
            yield io.TextIOWrapper(stream, encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text (it has the byte {error.object[error.start]:#04x}). Save it with the UTF-8 "
            "encoding, which spreadsheets call 'CSV UTF-8'."
        ) from None
