"""Which checkpoint `resume_from_checkpoint` means. All ranks must call this, and they get the same answer."""

import os
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object

from ...notices import notice
from .defects import defect_of
from .folders import checkpoints_in


def choose_checkpoint(asked_for: bool | str | os.PathLike, args: Any) -> Path:
    if not isinstance(asked_for, bool):
        if defect := _defect_on_any_disk(Path(asked_for), args):
            raise ValueError(f"Cannot resume from {asked_for}, because {defect}.")
        return Path(asked_for)
    run = Path(args.output_dir)
    for name in gather_object([path.name for path in checkpoints_in(run)] if args.process_index == 0 else []):
        if not (defect := _defect_on_any_disk(run / name, args)):
            return run / name
        notice(f"{run / name} is passed over, because {defect}.")
    raise ValueError(f"No valid checkpoint found in {run}. Leave out `resume_from_checkpoint` to start afresh.")


def _defect_on_any_disk(checkpoint: Path, args: Any) -> str | None:
    defect = None
    if not checkpoint.is_dir():
        defect = "there is no such folder" + (f" on rank {args.process_index}" if args.world_size > 1 else "")
    elif args.should_save:
        defect = defect_of(checkpoint)
    return next(filter(None, gather_object([defect])), None)
