"""What is saved with a model besides its weights."""

import copy
import os
from typing import Any

from trl import DPOTrainer

from ..objectives.build import OBJECTIVE_FIELDS
from .card import record_objective
from .loss_plan import LossPlan


class Saving(DPOTrainer):
    loss_plan: LossPlan
    args: Any

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            record_objective(self.args.output_dir, str(self.loss_plan))

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        folder = output_dir or self.args.output_dir
        # Trainer pickles the config, and a user's function may be a lambda.
        live, self.args = self.args, copy.copy(self.args)
        as_data = live.to_dict()
        vars(self.args).update({name: as_data[name] for name in OBJECTIVE_FIELDS})
        try:
            super()._save(folder, state_dict)
        finally:
            self.args = live
        if self.args.should_save:
            if os.path.samefile(folder, self.args.output_dir) and not os.path.exists(os.path.join(folder, "README.md")):
                self.create_model_card(os.path.basename(os.path.abspath(folder)))
            record_objective(folder, str(self.loss_plan))
