"""What ranks do together. Every function here must be called by all of them."""

from collections.abc import Callable
from typing import TypeVar

import torch
from accelerate import PartialState
from accelerate.utils import gather, gather_object, pad_across_processes
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

Result = TypeVar("Result")


def gather_or_fail(work: Callable[[], Result], doing: str) -> list[Result]:
    """Each rank's result. If one raises, so do the others, with its message, or they would wait for ever."""
    try:
        result = work()
    except Exception as error:
        gather_object([(None, f"{type(error).__name__}: {error}")])
        raise
    outcomes = gather_object([(result, None)])
    for rank, (_, failure) in enumerate(outcomes):
        if failure:
            raise RuntimeError(f"Rank {rank} could not {doing}. {failure}")
    return [result for result, _ in outcomes]


def in_turn(work: Callable[[], Result], doing: str) -> Result:
    """Run `work` on the first rank, then on each other machine's first, then on the rest, which find its files."""
    state, results = PartialState(), []
    own_turn = 0 if state.is_main_process else 1 if state.is_local_main_process else 2
    for turn in range(3):
        gather_or_fail((lambda: results.append(work())) if turn == own_turn else lambda: None, doing)
    return results[0]


def gather_uneven(rows: Tensor) -> Tensor:
    """All ranks' rows, of which each may have any number."""
    if PartialState().num_processes == 1:
        return rows
    counts = gather_object([len(rows)])
    parts = gather(pad_across_processes(rows).contiguous()).tensor_split(len(counts))
    return torch.cat([part[:count] for part, count in zip(parts, counts, strict=True)])


def take_first_ranks_weights(model: nn.Module) -> None:
    weights = [weight.data for weight in (*model.parameters(), *model.buffers())]
    if any(isinstance(weight, DTensor) for weight in weights):  # transformers split it among the ranks as it loaded
        return
    for weight in weights:
        dense = weight.to(PartialState().device).contiguous()
        torch.distributed.broadcast(dense, 0)
        weight.copy_(dense)
