"""Which models give the same scores packed as padded."""

from typing import Any

from torch import nn

from .packing import attention_layers

# Each is tested for equal loss and gradients. In these, tokens meet only in causal or sliding-window attention.
PACKED_MODEL_TYPES = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "olmo3",
    "phi",
    "phi3",
    "qwen2",
    "qwen2_moe",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "starcoder2",
)


def language_model_of(model: Any) -> Any:
    """The transformers model under a PEFT model, or `model` itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def packing_obstacle(model: Any) -> str | None:
    """Why packing might change this model's scores, or None if it does not."""
    language_model = language_model_of(model)
    config = language_model.config
    backend = config._attn_implementation
    if config.model_type not in PACKED_MODEL_TYPES:
        return f"it is not known to be exact for {config.model_type} models"
    layers = attention_layers(language_model)
    if not layers or not all(type(layer).__module__.startswith("transformers.models.") for layer in layers):
        return "the model has attention code of its own"
    if backend not in ("sdpa", "eager") and "flash" not in backend:
        return f"it does not work with {backend}"
    if not getattr(config, "is_causal", True) or getattr(config, "use_bidirectional_attention", False):
        return "the model's attention is not causal"
    if getattr(config, "reorder_and_upcast_attn", False):
        return "`reorder_and_upcast_attn` bypasses the attention interface"
    if depends_on_batch_length(config):
        return "the model's rotary embedding depends on the length of the batch"
    if getattr(language_model, "is_quantized", False) and not getattr(language_model, "is_loaded_in_4bit", False):
        return "of the quantised formats it is known to be exact only for 4-bit bitsandbytes"
    for adapter in getattr(model, "peft_config", {}).values():
        if adapter.peft_type != "LORA" or adapter.alora_invocation_tokens:
            return "of the adapters it is known to be exact only for LoRA"
    return None


def depends_on_batch_length(config: Any) -> bool:
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    by_layer_type = [value for value in parameters.values() if isinstance(value, dict)]
    return any(rope.get("rope_type") in ("dynamic", "longrope") for rope in (parameters, *by_layer_type))


def has_dropout(model: nn.Module) -> bool:
    """Whether training draws noise, which rows would share along with their prefix."""
    rates = ("attention_dropout", "residual_dropout", "embedding_dropout", "jitter_noise")
    return any(
        module.p > 0 if isinstance(module, nn.Dropout) else any(_is_positive(vars(module).get(rate)) for rate in rates)
        for module in model.modules()
    )


def _is_positive(rate: Any) -> bool:
    return isinstance(rate, float) and rate > 0


def keep_4bit_layers_trainable(model: nn.Module) -> None:
    """On some CPUs, bitsandbytes repacks its weights at the first evaluation, for a kernel that has no backward."""
    for module in model.modules():
        if getattr(module, "support_avx512bf16_for_cpu", False):
            vars(module)["support_avx512bf16_for_cpu"] = False


def has_own_forward(model: Any) -> bool:
    """False once a trainer has wrapped it. In a copy of such a model, only TRL's fused head runs the copy's weights."""
    return not isinstance(model, nn.Module) or "forward" not in vars(language_model_of(model))
