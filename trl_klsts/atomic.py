"""Writing a file so that a kill leaves the old one or the new one."""

import os
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    # Several ranks may write at once, and Trainer uploads nothing that starts with an underscore.
    unfinished = path.with_name(f"_{path.name}.{os.getpid()}.partial")
    try:
        unfinished.write_bytes(content)
        unfinished.replace(path)
    finally:
        with suppress(OSError):
            unfinished.unlink()
