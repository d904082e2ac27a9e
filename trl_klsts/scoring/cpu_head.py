"""The fused head's outputs from ordinary logits.

Without Triton, TRL's head makes dozens of passes over tiles far larger than a CPU's cache, and takes several times as
long as its matrix products.
"""

from types import SimpleNamespace

import torch
from torch import Tensor

# TRL's head holds about five float32 tiles of up to this size, and whole logits are held at most twice over.
_TILE_TOKENS, _TILE_VOCABULARY = 4096, 32768
_CACHED_LOGITS = 1 << 20


def logits_are_cheaper(device: torch.device, scored: int, padded: int, vocabulary: int) -> bool:
    """Whether the logits of `scored` tokens take less time and memory than TRL's head over `padded` tokens."""
    # Ranks that chose differently would gather the head's weights at different points.
    alone = not torch.distributed.is_available() or not torch.distributed.is_initialized()
    tile = min(padded, _TILE_TOKENS) * min(vocabulary, _TILE_VOCABULARY)
    return device.type == "cpu" and alone and scored * vocabulary <= 2 * tile


def outputs_from_logits(logits: Tensor, targets: Tensor) -> SimpleNamespace:
    """`logits` is (1, tokens, vocabulary), and each output (1, tokens)."""
    step = max(_CACHED_LOGITS // logits.shape[-1], 1)
    chunks = [_chunk(*chunk) for chunk in zip(logits.squeeze(0).split(step), targets.split(step), strict=True)]
    return SimpleNamespace(aux_loss=None, **{name: torch.cat([c[name] for c in chunks])[None] for name in chunks[0]})


def _chunk(logits: Tensor, targets: Tensor) -> dict[str, Tensor]:
    logits = logits.float()
    log_probs = logits.log_softmax(-1)
    chosen = log_probs.gather(-1, targets[:, None])[:, 0]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        probs = log_probs.exp()
        return {
            "log_probs": chosen,
            "entropy": -torch.linalg.vecdot(probs, log_probs),
            "log_sum_sq_probs": 2 * torch.linalg.vector_norm(probs, dim=-1).log(),
            "mean_logits": logits.mean(-1),
            "is_top1": logits.max(-1).indices == targets,
        }
