"""Checkpoint folders appear and disappear by renaming, so a kill never leaves half of one under its own name.

A checkpoint moves from `_saving/writing/checkpoint-N` to `_saving/checkpoint-N` once it is whole, and from there to its
place. Trainer neither lists nor uploads what is under `_saving`.
"""

import errno
import os
import re
import shutil
from contextlib import suppress
from pathlib import Path

from transformers.trainer_utils import sort_checkpoints

from .defects import defect_of

_SCRATCH = "_saving"
_NAME = re.compile(r"checkpoint-(\d+)")


def checkpoint_name(step: int) -> str:
    return f"checkpoint-{step}"


def checkpoints_in(run: Path) -> list[Path]:
    """Whole or not, from the highest step down."""
    steps = {path: int(found[1]) for path in run.glob("*") if (found := _NAME.fullmatch(path.name)) and path.is_dir()}
    return sorted(steps, key=steps.__getitem__, reverse=True)


def staging_folder(run: Path) -> Path:
    return run / _SCRATCH / "writing"


def flush(folder: Path) -> None:
    """Without this, a power cut could keep a rename and lose the data. A full network disk shows only now, too."""
    for path in (*folder.rglob("*"), folder):
        _sync(path)


def publish(run: Path, name: str, may_copy: bool) -> None:
    """Put the staged checkpoint in its place. All ranks may call this at once: one rename wins on each disk."""
    staged = staging_folder(run) / name
    try:
        staged.rename(run / _SCRATCH / name)
    except FileNotFoundError:
        return
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        if not may_copy:
            return
        shutil.copytree(staged, run / name, dirs_exist_ok=True)  # a mounted bucket may be unable to rename folders
    tidy(run)


def tidy(run: Path) -> None:
    """Finish moving a whole checkpoint to its place, and remove all else that a save or a kill left."""
    for ready in checkpoints_in(run / _SCRATCH):
        if (run / ready.name).exists():  # Trainer can save a step twice
            _discard(run / ready.name)
        ready.rename(run / ready.name)
        _sync(run)
    shutil.rmtree(run / _SCRATCH, ignore_errors=True)


def rotate(run: Path, limit: int, protected: list[Path]) -> None:
    """Delete checkpoints down to `limit`: the half-written first, and then the oldest, in Trainer's order."""
    numbered = checkpoints_in(run)
    by_age = [path for path in map(Path, sort_checkpoints(str(run), use_mtime=True)) if path in numbered]
    kept = {path.resolve() for path in protected}
    spare = sorted((path for path in by_age if path.resolve() not in kept), key=lambda path: defect_of(path) is None)
    for path in spare[: max(len(by_age) - limit, 0)]:
        _discard(path)


def _discard(checkpoint: Path) -> None:
    scratch = checkpoint.parent / _SCRATCH
    discarded = scratch / "discarded" / checkpoint.name
    try:
        discarded.parent.mkdir(parents=True, exist_ok=True)
        checkpoint.rename(discarded)
    except OSError:
        shutil.rmtree(checkpoint, ignore_errors=True)
    shutil.rmtree(discarded.parent, ignore_errors=True)
    with suppress(OSError):
        scratch.rmdir()


def _sync(path: Path) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some file systems cannot sync a folder, or anything. Only an error that means lost data counts.
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise
