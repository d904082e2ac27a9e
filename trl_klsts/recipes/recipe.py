"""Resolved settings, sorted into the objects that read them."""

from typing import Any

from accelerate.utils import patch_environment
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments

from ..config import PPPOConfig
from ..data import SourceSettings, load_splits
from .checks import check_length_column, check_settings
from .library_errors import explaining_mistakes
from .schema import CompanionModels, values_for

# Building a config with one of these probes the hardware or imports DeepSpeed.
_DEVICE_KEYS = (
    "tf32",
    "deepspeed",
    "fsdp",
    "ddp_backend",
    "torch_compile",
    "torch_compile_backend",
    "torch_compile_mode",
)


class Recipe:
    def __init__(self, settings: dict[str, Any]) -> None:
        self.settings = settings
        check_settings(settings)
        self.model = ModelConfig(**values_for(ModelConfig, settings))
        self.companions = CompanionModels(**values_for(CompanionModels, settings))
        self.script = ScriptArguments(**values_for(ScriptArguments, settings))
        self.mixture = DatasetMixtureConfig(**values_for(DatasetMixtureConfig, settings))
        self.sources = SourceSettings(**values_for(SourceSettings, settings))

    def config(self, **changes: Any) -> PPPOConfig:
        with explaining_mistakes(self.settings):
            return PPPOConfig(**values_for(PPPOConfig, self.settings) | changes)

    def config_without_devices(self) -> PPPOConfig:
        """The config as it would be on a CPU, which any machine can build and so check."""
        values = {key: value for key, value in values_for(PPPOConfig, self.settings).items() if key not in _DEVICE_KEYS}
        values["use_cpu"] = True
        # A cluster's scheduler may have set these, and the config would then wait for the other machines.
        with patch_environment(WORLD_SIZE="1", LOCAL_RANK="-1"), explaining_mistakes(self.settings):
            return PPPOConfig(**values)

    @property
    def model_id(self) -> str:
        if not self.model.model_name_or_path:
            raise ValueError("Set `model_name_or_path` to a model's id on the Hub or its folder.")
        return self.model.model_name_or_path

    def load_data(self, config: PPPOConfig, need_eval: bool = False) -> tuple[Any, Any]:
        """The training set, and the evaluation set if it is needed here or by the run, or else None."""
        need_eval, seed = need_eval or evaluates(config), self.split_seed(config)
        splits = load_splits(self.script, self.mixture, self.sources, config, need_eval=need_eval, seed=seed)
        check_length_column(config, splits[0])
        return splits

    def split_seed(self, config: PPPOConfig) -> int:
        seed = self.settings.get("test_split_seed")
        return config.seed if seed is None else seed


def evaluates(config: PPPOConfig) -> bool:
    return config.eval_strategy != "no" or config.eval_on_start
