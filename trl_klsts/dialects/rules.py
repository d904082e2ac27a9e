"""The kinds of rule that the table is made of."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum
from numbers import Real
from pathlib import PurePath
from typing import Any

from .translation import Translation

Action = Callable[[Translation, str, Any], None]


@dataclass(frozen=True)
class Rule:
    """What to do with one old key, and the type of its value: a type hint, or the name of a field that has it."""

    apply: Action
    kind: Any = Any


def renamed(target: str, *, kind: Any = None, null: Any = None) -> Rule:
    """The same value under a new name. `null` is what an explicit null used to mean."""

    def apply(translation: Translation, key: str, value: Any) -> None:
        value = null if value is None else value
        if value is None:
            translation.drop(key, "it is null")
        else:
            translation.assign(key, target, value)

    return Rule(apply, kind or target)


def switch(target: str, when_on: Any) -> Rule:
    """A flag that became one value of another setting."""

    def apply(translation: Translation, key: str, value: Any) -> None:
        if value:
            translation.assign(key, target, when_on)
        else:
            translation.drop(key, "it is off")

    return Rule(apply, bool | None)


def retired(reason: str) -> Rule:
    """A key that cannot change the trained model any more."""
    return Rule(lambda translation, key, _: translation.drop(key, reason))


def unsupported(advice: str, *, harmless: tuple[Any, ...] = (False,)) -> Rule:
    """A key that would change the result in a way that is not offered, unless it is null or `harmless`."""

    def apply(translation: Translation, key: str, value: Any) -> None:
        if value is not None and value not in harmless:
            raise ValueError(f"`{key}` is not supported: {advice}.")
        translation.drop(key, f"it is {value!r}")

    return Rule(apply)


def other_method(name: str) -> Rule:
    def apply(translation: Translation, key: str, value: Any) -> None:
        raise ValueError(f"`{key}` belongs to {name}, which trl-klsts does not train.")

    return Rule(apply)


def number(key: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise ValueError(f"`{key}` must be a finite number, not {value!r}.")
    return float(value)


def warmup_ratio(translation: Translation, key: str, value: Any) -> None:
    ratio = 0.0 if value is None else number(key, value)
    if not 0 <= ratio <= 1:
        raise ValueError(f"`{key}` must lie between 0 and 1, not {value!r}.")
    if key not in translation.overrides and "warmup_steps" not in translation.overrides:
        if translation.new.get("warmup_steps"):
            translation.drop(key, "a positive `warmup_steps` has always taken precedence")
            return
        translation.new.pop("warmup_steps", None)
    # `warmup_steps: 1.0` would be one step. The nearest share below it rounds up to the whole run.
    translation.assign(key, "warmup_steps", min(ratio, math.nextafter(1, 0)))


def hub_organization(translation: Translation, key: str, value: Any) -> None:
    name = translation.new.get("hub_model_id") or PurePath(translation.new.get("output_dir") or "trainer_output").name
    if value is None or "/" in name:
        translation.drop(key, "it is null" if value is None else "`hub_model_id` names the owner")
    else:
        translation.new.pop("hub_model_id", None)
        translation.assign(key, "hub_model_id", f"{value}/{name}")


def strategy(target: str) -> Rule:
    def apply(translation: Translation, key: str, value: Any) -> None:
        renamed(target).apply(translation, key, "no" if value is False else value)

    return Rule(apply, target)


def false_is_no(translation: Translation, key: str) -> None:
    """YAML parsers read a bare `no` as false."""
    if translation.new[key] is False:
        translation.new[key] = "no"


def null_is_none(translation: Translation, key: str) -> None:
    if translation.new[key] is None:
        translation.new[key] = "none"
        translation.say(f"A null `{key}` becomes 'none'.")


def enum_is_its_value(translation: Translation, key: str) -> None:
    if isinstance(translation.new[key], Enum):
        translation.new[key] = translation.new[key].value


def loading_arguments(translation: Translation, key: str) -> None:
    """Left as they are, the old names would lose against the `dtype` and attention that TRL fills in."""
    arguments = translation.new[key]
    if not isinstance(arguments, dict) or not arguments.keys() & {"torch_dtype", "use_flash_attention_2"}:
        return
    arguments = translation.new[key] = dict(arguments)
    dtype, flash = arguments.pop("torch_dtype", ...), arguments.pop("use_flash_attention_2", False)
    if dtype is not ...:
        translation.assign(f"{key}.torch_dtype", f"{key}.dtype", dtype or "float32")
    if flash:
        translation.assign(f"{key}.use_flash_attention_2", f"{key}.attn_implementation", "flash_attention_2")
