"""Resolved settings, sorted into the objects that read them."""

from dataclasses import fields
from typing import Any

from accelerate.utils import patch_environment
from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments
from trl.scripts.utils import DatasetConfig

from ..config import PPPOConfig
from ..data import SourceSettings, load_splits
from ..notices import notice
from ..spelling import require_known
from .schema import CompanionModels, ComparisonSettings, values_for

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
        _check_dataset_entries(settings.get("datasets", []))
        if (steps := settings.get("gradient_accumulation_steps", 1)) < 1:
            raise ValueError(f"`gradient_accumulation_steps` must be at least 1, not {steps}.")
        self.model = ModelConfig(**values_for(ModelConfig, settings))
        self.companions = CompanionModels(**values_for(CompanionModels, settings))
        self.script = ScriptArguments(**values_for(ScriptArguments, settings))
        self.mixture = DatasetMixtureConfig(**values_for(DatasetMixtureConfig, settings))
        self.sources = SourceSettings(**values_for(SourceSettings, settings))
        _mention_idle_settings(settings)

    def config(self, **changes: Any) -> PPPOConfig:
        return PPPOConfig(**values_for(PPPOConfig, self.settings) | changes)

    def config_without_devices(self) -> PPPOConfig:
        """The config as it would be on a CPU, which any machine can build and so check."""
        values = {key: value for key, value in values_for(PPPOConfig, self.settings).items() if key not in _DEVICE_KEYS}
        values["use_cpu"] = True
        # A cluster's scheduler may have set these, and the config would then wait for the other machines.
        with patch_environment(WORLD_SIZE="1", LOCAL_RANK="-1"):
            return PPPOConfig(**values)

    @property
    def model_id(self) -> str:
        if not self.model.model_name_or_path:
            raise ValueError("Set `model_name_or_path` to a model's id on the Hub or its folder.")
        return self.model.model_name_or_path

    def load_data(self, config: PPPOConfig, need_eval: bool = False) -> tuple[Any, Any]:
        """The training set, and the evaluation set if it is needed here or by the run, or else None."""
        need_eval, seed = need_eval or evaluates(config), self.split_seed(config)
        return load_splits(self.script, self.mixture, self.sources, config, need_eval=need_eval, seed=seed)

    def split_seed(self, config: PPPOConfig) -> int:
        seed = self.settings.get("test_split_seed")
        if seed is not None and seed < 0:
            raise ValueError(f"`test_split_seed` must be at least 0, not {seed}.")
        return config.seed if seed is None else seed


def evaluates(config: PPPOConfig) -> bool:
    return config.eval_strategy != "no" or config.eval_on_start


def _check_dataset_entries(entries: list[dict[str, Any]]) -> None:
    for entry in entries:
        for key in entry:
            require_known("datasets", key, [field.name for field in fields(DatasetConfig)])
        if "path" not in entry:
            raise ValueError("Each entry of `datasets` needs a `path`.")


def _mention_idle_settings(settings: dict[str, Any]) -> None:
    """TRL accepts these and ignores them, so they are no error."""
    needs = {"use_peft": ("lora_", "use_rslora", "use_dora"), "load_in_4bit": ("bnb_4bit_", "use_bnb_")}
    for switch, prefixes in needs.items():
        idle = [f"`{key}`" for key, value in settings.items() if key.startswith(prefixes) and value]
        if idle and not settings.get(switch):
            notice(f"Without `{switch}`, these have no effect: {', '.join(idle)}.")
    if idle := [f"`{key}`" for key, value in values_for(ComparisonSettings, settings).items() if value]:
        notice(f"These are for `trl-klsts compare`, and have no effect on a single run: {', '.join(idle)}.")
    if settings.get("do_train") is False:
        notice("`do_train` has no effect: `trl-klsts train` always trains.")
    if settings.get("do_eval") and settings.get("eval_strategy", "no") == "no" and not settings.get("eval_on_start"):
        notice("`do_eval` has no effect, as in TRL. Set `eval_strategy` to evaluate.")
    if settings.get("do_predict"):
        notice("`do_predict` has no effect: there is no prediction stage.")
