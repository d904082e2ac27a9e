"""Loading a checkpoint's weights into the model that is being trained."""

from pathlib import Path
from typing import Any

from accelerate.utils import is_peft_model
from safetensors import safe_open
from trl import DPOTrainer


class Reloading(DPOTrainer):
    """Mixtures of experts, vision models and some others are saved under older weight names than they have in memory.

    Trainer passes such weights over with a warning, and goes on with the ones that the model had.
    """

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        if not self._load_if_renamed(resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_best_model(self) -> None:
        if not self._load_if_renamed(self.state.best_model_checkpoint):
            super()._load_best_model()

    def _load_if_renamed(self, checkpoint: str) -> bool:
        # These keep files of their own, under the names in memory.
        if is_peft_model(self.model) or self.is_fsdp_enabled or self.is_deepspeed_enabled:
            return False
        files = [safe_open(path, "pt") for path in Path(checkpoint).glob("model*.safetensors")]
        if set().union(*(file.keys() for file in files)) <= self.model.state_dict().keys():
            return False
        saved, report = type(self.model).from_pretrained(checkpoint, dtype=self.model.dtype, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{checkpoint} is of another model: it has no weight {missing[0]}.")
        self.model.load_state_dict(saved.state_dict())
        return True
