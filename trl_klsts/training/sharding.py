"""Whether FSDP or DeepSpeed has split the weights among the ranks."""

from typing import Any

from accelerate.utils import DistributedType, parse_flag_from_env
from torch import nn
from torch.distributed.fsdp import FSDPModule


def is_sharded(args: Any) -> bool:
    """Whether an engine takes over the weights, so that the policy cannot run until that has prepared it."""
    return (
        bool(args.fsdp)
        or parse_flag_from_env("ACCELERATE_USE_FSDP")  # until the trainer is built, the only sign of a launcher's FSDP
        or args.distributed_state.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)
        or args.deepspeed_plugin is not None
    )


def splits_weights(trainer: Any) -> bool:
    """Whether each rank holds only a part of the weights, so that every forward pass is a collective call."""
    return trainer.is_fsdp_enabled or (
        trainer.is_deepspeed_enabled and trainer.accelerator.state.deepspeed_plugin.zero_stage == 3
    )


def reshard(model: nn.Module) -> None:
    """After a forward pass, FSDP2 keeps whole copies in the place of some weights until the backward pass."""
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
