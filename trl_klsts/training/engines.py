"""Evaluating a model that DDP or DeepSpeed has not taken over yet, and training it afterwards."""

from typing import Any

from accelerate.utils import DistributedType
from trl import DPOTrainer
from trl.models.utils import prepare_deepspeed

from ..notices import notice
from .overrides import replaced


class EngineHandover(DPOTrainer):
    """Trainer would keep the model as it was prepared for an evaluation.

    DDP ranks then train without ever exchanging gradients, and ZeRO-3 fails. Under ZeRO-2 it refuses to evaluate.
    """

    model: Any
    model_wrapped: Any
    _has_trained = False
    _evaluation_engine: Any = None

    def train(self, *args: Any, **kwargs: Any) -> Any:
        if self._evaluation_engine is not None:
            _dismantle(self._evaluation_engine)
            self._evaluation_engine = None
        has_engine = self.accelerator.distributed_type != DistributedType.NO
        if has_engine and not (self._has_trained or self.is_fsdp_enabled):
            self.model._is_accelerate_prepared = False
            self.model_wrapped = self.model
        self._has_trained = True
        return super().train(*args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_deepspeed_enabled or self.deepspeed is not None:
            return super().evaluation_loop(*args, **kwargs)
        if self._evaluation_engine is None:
            # Unlike Trainer, this works on a copy of the config, so the optimizer and the schedule stay in it.
            self._evaluation_engine = prepare_deepspeed(self.model, self.accelerator)
        with replaced(self, deepspeed=self._evaluation_engine):
            return super().evaluation_loop(*args, **kwargs)

    def _wrap_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        return self._evaluation_engine or super()._wrap_model(model, *args, **kwargs)


def _dismantle(engine: Any) -> None:
    """`destroy` alone leaves backward hooks that call the old engine, and its choice of weights to keep gathered."""
    engine.empty_partition_cache()
    engine.destroy()
    for module in engine.module.modules():
        for hook in ("pre_bwd_fn", "post_bwd_fn"):
            vars(module).pop(hook, None)
    for weight in engine.module.parameters():
        if hasattr(weight, "ds_persist"):
            weight.ds_persist = False


def keep_batches_whole_and_even(args: Any) -> None:
    """Undo the two settings of accelerate's loaders that pairs cannot follow on several ranks."""
    loading = args.accelerator_config
    if args.world_size > 1 and loading.dispatch_batches:
        loading.dispatch_batches = False
        notice("`dispatch_batches` is turned off: it would send a pair's two answers to different ranks.")
    if args.world_size > 1 and not loading.even_batches:
        loading.even_batches = True
        notice("`even_batches` is turned on, to keep the ranks in step. The pairs that it repeats never count.")
