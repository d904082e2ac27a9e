"""What `check` prints."""

from collections.abc import Iterator
from typing import Any

import yaml

from ..config import PPPOConfig
from ..data import describe_pairs, prepare_pairs, shared_prompts
from ..dialects.redaction import holds_secret
from ..notices import notice
from ..training.loss_plan import plan_losses
from .loading import load_tokenizer
from .recipe import Recipe


def settings_as_yaml(settings: dict[str, Any]) -> str:
    return yaml.safe_dump(_without_secrets(settings), sort_keys=True, allow_unicode=True, width=120)


def audit_data(recipe: Recipe, config: PPPOConfig) -> Iterator[str]:
    processing_class = load_tokenizer(recipe, config)
    train_set, eval_set = recipe.load_data(config)
    prepared, audit = prepare_pairs(train_set, processing_class, config, "train")
    yield str(audit)
    if eval_set is not None:
        _, eval_audit = prepare_pairs(eval_set, processing_class, config, "eval")
        yield str(eval_audit)
        yield f"Prompts shared between the two sets: {shared_prompts(audit, eval_audit)}"
    yield describe_pairs(prepared, audit, processing_class, config)
    # Only the labels tell whether there are ties, which shape the objective.
    yield f"Objective: {plan_losses(config, tie_share=audit.tie_share)}"


def _without_secrets(value: Any) -> Any:
    """Also copies each container, so that YAML writes no aliases."""
    if isinstance(value, list | tuple):
        return [_without_secrets(item) for item in value]
    if not isinstance(value, dict):
        return value
    secrets = [key for key, held in value.items() if holds_secret(str(key), held)]
    for key in secrets:
        notice(f"`{key}` is left out of the printed settings, as it may be a secret.")
    return {key: _without_secrets(held) for key, held in value.items() if key not in secrets}
