"""Saving a checkpoint so that it is there whole or not at all."""

import shutil
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from transformers.trainer import TRAINER_STATE_NAME

from ..overrides import replaced
from ..saving.model import Saving
from .defects import defect_of
from .folders import checkpoint_name, checkpoints_in, flush, publish, rotate, staging_folder


class Checkpointing(Saving):
    """Trainer writes into a staging folder. It is published, pushed and rotated only once every rank has finished."""

    _staging: Path | None = None

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        run, name = Path(self._get_output_dir(trial)), checkpoint_name(self.state.global_step)
        best_before = self.state.best_model_checkpoint
        try:
            self._stage_checkpoint(model, trial, run, name)
            _meet("written")
            if self.is_local_process_zero():
                flush(staging_folder(run))
            _meet("flushed")
            publish(run, name, may_copy=self.is_local_process_zero())
        except Exception as error:
            self.state.best_model_checkpoint = best_before
            failure = _failure(run, name, error)
            shutil.rmtree(staging_folder(run), ignore_errors=True)
            raise failure from error
        _meet("published")
        if self.args.push_to_hub:
            self._push_from_checkpoint(str(run / name))
        if self.args.should_save and (limit := self.args.save_total_limit or 0) > 0:
            rotate(run, limit, [run / name, *map(Path, filter(None, [self.state.best_model_checkpoint]))])
        _meet("rotated")

    def _stage_checkpoint(self, model: Any, trial: Any, run: Path, name: str) -> None:
        staged = staging_folder(run) / name
        with replaced(self, _staging=staged.parent):
            super()._save_checkpoint(model, trial)
        # Trainer has looked for the best checkpoint in the staging folder.
        self._locate_best_checkpoint(run, about_to_appear=name)
        if self.args.should_save:
            self.state.save_to_json(str(staged / TRAINER_STATE_NAME))

    def _finalize_training(self, trial: Any, *args: Any, **kwargs: Any) -> Any:
        best = self.state.best_model_checkpoint
        if best is None or self.args.save_total_limit != 1:
            return super()._finalize_training(trial, *args, **kwargs)
        with replaced(self.args, save_total_limit=None):  # Trainer would delete the last checkpoint file by file
            output = super()._finalize_training(trial, *args, **kwargs)
        if self.args.should_save:
            rotate(Path(self._get_output_dir(trial)), 1, [Path(best)])
        return output

    def _locate_best_checkpoint(self, run: Path, about_to_appear: str | None = None) -> None:
        if self.state.best_global_step:
            best = run / checkpoint_name(self.state.best_global_step)
            if best.name == about_to_appear or best.is_dir():
                self.state.best_model_checkpoint = str(best)

    def _get_output_dir(self, trial: Any) -> str:
        return super()._get_output_dir(trial) if self._staging is None else str(self._staging)

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        if self._staging is None:
            super()._push_from_checkpoint(checkpoint_folder)


def _meet(stage: str) -> None:
    """A barrier that cannot be mistaken for some other collective call of a rank that has failed."""
    if set(gather_object([stage])) != {stage}:
        raise RuntimeError("another rank failed")


def _failure(run: Path, name: str, error: Exception) -> OSError:
    # torch and safetensors report a full disk in words of their own, so the free space is shown.
    space = f" The disk has {shutil.disk_usage(run).free / 1e6:,.0f} MB free." if run.is_dir() else ""
    last = next((path for path in checkpoints_in(run) if defect_of(path) is None), None)
    advice = f"{last} is whole: resume with `resume_from_checkpoint=True`" if last else "There is no earlier one"
    return OSError(f"{run / name} could not be saved ({type(error).__name__}: {error}).{space} {advice}.")
