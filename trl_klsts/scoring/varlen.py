"""Attention over a whole trie in one variable-length kernel call, once that kernel has proved itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface

from ..notices import notice
from .attention import TrieMask, attend_by_branch
from .rows import Row, to_device
from .trie import Trie

Kernel = Callable[..., Tensor]
_verdicts: dict[tuple, bool] = {}


def proven_kernel(module: nn.Module, query: Tensor, value: Tensor, mask: TrieMask, **options: Any) -> Kernel | None:
    """The kernel for this backend and device, if there is one and it agrees with eager attention.

    Builds differ in how they align fewer queries than keys, and a wrong alignment raises nothing.
    """
    if "flash" in mask.backend:
        kernel: Kernel = _flash_kernel
    elif mask.backend == "sdpa" and value.is_cuda and value.dtype != torch.float32:
        kernel = _torch_kernel
    else:
        return None
    case = (mask.backend, type(module), value.device, value.dtype, query.shape[1::2], value.shape[1], bool(mask.window))
    if case not in _verdicts:
        try:
            problem = None if _agrees(kernel, module, query, value, mask, options) else "it gives other values"
        except (AssertionError, RuntimeError, TypeError, ValueError) as error:
            problem = str(error).partition("\n")[0] or repr(error)
        if problem:
            notice(f"The variable-length attention kernel is not used ({problem}). Results are the same, but slower.")
        _verdicts[case] = problem is None
    return kernel if _verdicts[case] else None


def _extents(mask: TrieMask, device: torch.device) -> tuple[Tensor, Tensor, int, int]:
    """Where each branch's queries and keys end, and the most of each that a branch has."""
    sizes = np.array([(0, 0), *mask.trie.branches]).T
    ends = [
        mask.shared_by_layers((side, device), partial(to_device, counts.cumsum(dtype=np.int32), device))
        for side, counts in zip(("query ends", "key ends"), sizes, strict=True)
    ]
    return ends[0], ends[1], int(sizes[0].max()), int(sizes[1].max())


def _flash_kernel(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: TrieMask, **options: Any
) -> Tensor:
    names = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
    options |= dict(zip(names, _extents(mask, query.device), strict=True), sliding_window=mask.window)
    key, value = (mask.along_paths(states).transpose(0, 1)[None] for states in (key, value))
    return AttentionInterface()[mask.backend](module, query, key, value, None, **options)[0]


def _torch_kernel(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, mask: TrieMask, **options: Any
) -> Tensor:
    output: Any = varlen_attn(
        query.squeeze(0).transpose(0, 1).to(value.dtype).contiguous(),
        mask.along_paths(key.to(value.dtype)),
        mask.along_paths(value),
        *_extents(mask, query.device),
        scale=options.get("scaling"),
        window_size=(mask.window - 1 if mask.window else -1, 0),
        enable_gqa=query.shape[1] != key.shape[1],
    )
    return output[None]


def _agrees(kernel: Kernel, module: nn.Module, query: Tensor, value: Tensor, mask: TrieMask, options: dict) -> bool:
    """Compare outputs and gradients on a small trie with a shared prefix."""
    tokens = np.arange(40, dtype=np.int32)
    trie = Trie([Row(tokens, 1), Row(np.r_[tokens[:25], tokens[:8]], 1), Row(tokens[5:12], 1)])
    small = TrieMask(trie, mask.window and 6, mask.backend)
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(1, like.shape[1], len(trie.tokens), like.shape[3], generator=generator).to(value)
        for like in (query, value, value)
    ]

    def results(attend: Kernel, dtype: torch.dtype) -> Tensor:
        states = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        output = attend(module, *states, small, **options).float()
        gradients = torch.autograd.grad(output.square().sum(), states)
        return torch.cat([tensor.detach().float().flatten() for tensor in (output, *gradients)])

    # The hooks hide these tensors from activation checkpointing, which counts what a layer saves.
    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        expected = results(partial(attend_by_branch, backend="eager"), torch.float32)
        return bool((results(kernel, value.dtype) - expected).norm() < 0.03 * expected.norm())
