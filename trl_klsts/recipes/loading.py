"""The model and tokenizer that a recipe names."""

from typing import Any

from peft import PeftConfig, PeftModel
from transformers import AutoProcessor
from transformers.utils import cached_file, find_adapter_config_file
from trl import get_peft_config, get_quantization_config
from trl.trainer.utils import create_model_from_path

from ..config import PPPOConfig
from ..notices import notice
from .recipe import Recipe


def model_arguments(recipe: Recipe, config: PPPOConfig) -> dict[str, Any]:
    """The trainer's arguments that concern models. It also completes `config.model_init_kwargs`."""
    loading = {
        "revision": recipe.model.model_revision,
        "dtype": recipe.model.dtype,
        "attn_implementation": recipe.model.attn_implementation,
        "trust_remote_code": config.trust_remote_code,
    } | (config.model_init_kwargs or {})
    arguments = {"ref_model": recipe.companions.ref_model}
    adapter = _adapter_config(recipe, loading["revision"])
    if adapter is not None or recipe.companions.tokenizer_name_or_path:
        arguments["processing_class"] = load_tokenizer(recipe, config)
    if adapter is not None:
        config.model_init_kwargs = None
        return arguments | {"model": _load_adapter(recipe, config, adapter, loading)}
    config.model_init_kwargs = loading
    return arguments | {
        "model": recipe.model_id,
        "peft_config": get_peft_config(recipe.model),
        "quantization_config": get_quantization_config(recipe.model),
    }


def load_tokenizer(recipe: Recipe, config: PPPOConfig) -> Any:
    """The tokenizer, or the processor of a model that reads images."""
    source, revision = recipe.companions.tokenizer_name_or_path, None
    if source is None:
        source = recipe.model_id
        revision = (config.model_init_kwargs or {}).get("revision", recipe.model.model_revision)
        adapter = _adapter_config(recipe, revision)
        if adapter is not None and not _has_tokenizer(source, revision):
            source, revision = adapter.base_model_name_or_path, recipe.companions.base_model_revision
    return AutoProcessor.from_pretrained(source, revision=revision, trust_remote_code=config.trust_remote_code)


def _adapter_config(recipe: Recipe, revision: str | None) -> PeftConfig | None:
    if find_adapter_config_file(recipe.model_id, revision=revision) is not None:
        return PeftConfig.from_pretrained(recipe.model_id, revision=revision)
    if recipe.companions.base_model_revision:
        notice("`base_model_revision` has no effect: `model_name_or_path` is not an adapter.")
    return None


def _has_tokenizer(source: str, revision: str | None) -> bool:
    found = cached_file(source, "tokenizer_config.json", revision=revision, _raise_exceptions_for_missing_entries=False)
    return found is not None


def _load_adapter(recipe: Recipe, config: PPPOConfig, adapter: PeftConfig, loading: dict[str, Any]) -> PeftModel:
    """Train the adapter further. A new one on top of it would be saved without the weights that it builds on."""
    notice(
        f"{recipe.model_id} is an adapter for {adapter.base_model_name_or_path}. It is trained further with its own "
        "rank and modules, so `use_peft` and the `lora_*` settings have no effect."
    )
    base_loading = loading | {"revision": recipe.companions.base_model_revision or adapter.revision}
    if (quantization := get_quantization_config(recipe.model)) is not None:
        base_loading["quantization_config"] = quantization
    if config.world_size > 1:
        base_loading["device_map"] = None
    base = create_model_from_path(adapter.base_model_name_or_path, **base_loading)
    return PeftModel.from_pretrained(base, recipe.model_id, revision=loading["revision"], is_trainable=True)
