"""What is saved with a model besides its weights."""

import os
from typing import Any

from trl import DPOTrainer

from ..objectives.build import OBJECTIVE_FIELDS
from .card import record_objective
from .loss_plan import LossPlan
from .overrides import replaced


class Saving(DPOTrainer):
    loss_plan: LossPlan

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        super().create_model_card(*args, **kwargs)
        if self.is_world_process_zero():
            record_objective(self.args.output_dir, str(self.loss_plan))

    def _save(self, output_dir: str | None = None, state_dict: dict | None = None) -> None:
        folder = output_dir or self.args.output_dir
        # Trainer pickles the config, and a user's function may be a lambda.
        as_data = self.args.to_dict()
        with replaced(self.args, **{name: as_data[name] for name in OBJECTIVE_FIELDS}):
            super()._save(folder, state_dict)
        if self.args.should_save:
            if os.path.samefile(folder, self.args.output_dir) and not os.path.exists(os.path.join(folder, "README.md")):
                self.create_model_card(os.path.basename(os.path.abspath(folder)))
            record_objective(folder, str(self.loss_plan))
