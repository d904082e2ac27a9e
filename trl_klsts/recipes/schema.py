"""The settings that a recipe may hold: the fields of TRL's classes and of ours."""

from copy import deepcopy
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import Any, Literal, get_type_hints

from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments

from ..config import PPPOConfig
from ..data import SourceSettings
from ..dialects import KEYS


@dataclass
class CompanionModels:
    """What a script would load itself and hand to the trainer."""

    ref_model: str | None = field(
        default=None, metadata={"help": "Id or path of the reference model, where it is not the starting model."}
    )
    tokenizer_name_or_path: str | None = field(
        default=None, metadata={"help": "Id or path of the tokenizer, where it is not the model's own."}
    )
    base_model_revision: str | None = field(
        default=None, metadata={"help": "Revision of the base model, where `model_name_or_path` is a PEFT adapter."}
    )


@dataclass
class SplitSettings:
    test_split_seed: int | None = field(
        default=None, metadata={"help": "Chooses the prompts that `test_split_size` holds out. Default: `seed`."}
    )


@dataclass
class ComparisonSettings:
    """What `trl-klsts compare` reads besides the settings of a run."""

    objectives: list[Any] | None = field(
        default=None, metadata={"help": "`compare`: each a `loss_type`, or settings with a `name` and a `grid`."}
    )
    grid: dict[str, Any] | None = field(
        default=None, metadata={"help": "`compare`: for each setting, the values to try with every objective."}
    )
    seeds: list[int] | None = field(default=None, metadata={"help": "`compare`: repeat each run. Default: `seed`."})
    baseline: str | None = field(
        default=None, metadata={"help": "`compare`, `evaluate`: what differences are from. Default: the first."}
    )
    held_out: dict[str, Any] | list[str] | None = field(
        default=None, metadata={"help": "`compare`, `evaluate`: files or data sets to measure on, listed or by name."}
    )


GROUPS = (
    ModelConfig,
    CompanionModels,
    ScriptArguments,
    DatasetMixtureConfig,
    SourceSettings,
    SplitSettings,
    ComparisonSettings,
    PPPOConfig,
)
FIELDS: dict[str, Field[Any]] = {entry.name: entry for group in GROUPS for entry in fields(group) if entry.init}

# These take more than their annotation says.
_WIDER_HINTS: dict[str, Any] = {
    "datasets": list[dict],
    "fsdp": bool | str | list[str] | None,
    "include_num_input_tokens_seen": bool | Literal["no", "all", "non_padding"],
    "lora_target_modules": str | list[str] | None,
    "resume_from_checkpoint": bool | str | None,
}


def hint_of(key: str) -> Any:
    """The type of a current or older setting."""
    if key in FIELDS:
        return _hints()[key]
    kind = KEYS[key].kind
    return hint_of(kind) | None if isinstance(kind, str) else kind


def values_for(group: type, settings: dict[str, Any]) -> dict[str, Any]:
    """Copies, because the classes rewrite their lists and mappings in place."""
    return {entry.name: deepcopy(settings[entry.name]) for entry in fields(group) if entry.name in settings}


@cache
def _hints() -> dict[str, Any]:
    hints = {name: hint for group in GROUPS for name, hint in get_type_hints(group).items()}
    for name, entry in FIELDS.items():
        # Our own fields check their names themselves, against registries that users extend.
        if choices := tuple(entry.metadata.get("choices", ())):
            names: Any = Literal[choices]
            hints[name] = names | None if isinstance(None, hints[name]) else names
        elif name.endswith("_kwargs"):  # Their annotations allow text only so that a command line can give JSON.
            hints[name] = dict | None
    return hints | _WIDER_HINTS
