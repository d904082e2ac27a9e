"""Settings that the libraries would ignore, train nothing with, or trip over only once the model has loaded."""

import re
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from transformers import Trainer
from trl.scripts.utils import DatasetConfig

from ..config import PPPOConfig
from ..notices import notice
from ..spelling import require_known
from ..training.overrides import replaced
from .schema import ComparisonSettings, values_for

_RANGES: dict[str, tuple[Callable[[float], bool], tuple[str, ...]]] = {
    "at least 1": (
        lambda value: value >= 1,
        (
            *("per_device_train_batch_size", "per_device_eval_batch_size", "pad_to_multiple_of", "lora_r"),
            *("gradient_accumulation_steps", "eval_accumulation_steps", "ref_model_sync_steps"),
        ),
    ),
    "above 0, or nothing is trained": (lambda value: value > 0, ("num_train_epochs", "lora_alpha")),
    "at least 1, or -1 to go by `num_train_epochs`": (lambda value: value != 0, ("max_steps",)),
    "at least 0": (
        lambda value: value >= 0,
        (
            *("seed", "test_split_seed", "learning_rate", "weight_decay", "adam_epsilon"),
            *("neftune_noise_alpha", "dataloader_num_workers"),
        ),
    ),
    "at least 0 and below 1": (lambda value: 0 <= value < 1, ("adam_beta1", "adam_beta2", "lora_dropout")),
    "between 0 and 1": (lambda value: 0 <= value <= 1, ("ref_model_mixup_alpha",)),
}
# Each switch, and how the names start of the settings that are read only under it.
_SWITCHES = {
    "use_peft": ("lora_", "use_rslora", "use_dora"),
    "load_in_4bit": ("bnb_4bit_", "use_bnb_"),
}
_OPTIMIZER_ARGUMENTS = re.compile(r"\w+=[^=,]+(,\w+=[^=,]+)*")
_BY_LENGTH = ("group_by_length", "batch_rebalance")


def check_settings(settings: dict[str, Any]) -> None:
    _check_ranges(settings)
    for entry in settings.get("datasets", []):
        for key in entry:
            require_known("datasets", key, [field.name for field in fields(DatasetConfig)])
        if "path" not in entry:
            raise ValueError("Each entry of `datasets` needs a `path`.")
    if (text := settings.get("optim_args")) and not _OPTIMIZER_ARGUMENTS.fullmatch(text.replace(" ", "")):
        raise ValueError(f"`optim_args` must be text such as 'momentum=0.9,nesterov=true', not {text!r}.")
    # For a stream, Trainer warns and keeps the data's order.
    is_stream = settings.get("dataset_streaming") or settings.get("streaming")
    strategy = settings.get("train_sampling_strategy")
    if strategy in _BY_LENGTH and settings.get("remove_unused_columns", True) and not is_stream:
        raise _lengths_missing(strategy)
    _mention_idle_settings(settings)


def check_optimizer_arguments(config: PPPOConfig) -> None:
    """Trainer passes over the entries that its optimizer does not read, so each is tried on its own."""
    if not config.optim_args or config.optim_target_modules or "lomo" in config.optim:  # These need the model.
        return

    def keywords(entry: str | None) -> Any:
        with replaced(config, optim_args=entry):
            try:
                return Trainer.get_optimizer_cls_and_kwargs(config)[1]
            except (ValueError, AttributeError) as error:
                raise ValueError(f"`optim` {config.optim.value} cannot take `optim_args` {entry!r}: {error}") from None

    if idle := [entry.strip() for entry in config.optim_args.split(",") if keywords(entry) == keywords(None)]:
        notice(f"These `optim_args` change nothing for `optim` {config.optim.value}: {', '.join(idle)}.")


def check_length_column(config: PPPOConfig, train_set: Any) -> None:
    is_needed = config.train_sampling_strategy in _BY_LENGTH and hasattr(train_set, "__len__")
    if is_needed and config.length_column_name not in train_set.column_names:
        raise _lengths_missing(
            config.train_sampling_strategy, f" The data has no column {config.length_column_name!r}."
        )


def _lengths_missing(strategy: str, finding: str = "") -> ValueError:
    return ValueError(
        f"`{strategy}` cannot measure pairs. Remove it, as a key or as `train_sampling_strategy`: packed batches have "
        "no padding to save. Or give each row its length in the column `length_column_name`, and set "
        f"`remove_unused_columns: false`.{finding}"
    )


def _check_ranges(settings: dict[str, Any]) -> None:
    unread = tuple(start for switch, starts in _SWITCHES.items() if not settings.get(switch) for start in starts)
    unread += () if settings.get("sync_ref_model") else ("ref_model_",)
    unread += ("num_train_epochs",) if settings.get("max_steps", -1) > 0 else ()
    faults = [
        f"`{key}` must be {wanted}; it is {settings[key]}."
        for wanted, (holds, keys) in _RANGES.items()
        for key in keys
        if settings.get(key) is not None and not key.startswith(unread) and not holds(settings[key])
    ]
    if faults:
        raise ValueError("\n".join(faults))


def _mention_idle_settings(settings: dict[str, Any]) -> None:
    """TRL accepts these and ignores them, so they are no error."""
    for switch, prefixes in _SWITCHES.items():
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
