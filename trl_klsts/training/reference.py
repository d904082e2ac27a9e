"""The reference's per-token log-probabilities, computed once for each distinct row."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from accelerate.utils import gather_object
from peft import PeftModel
from torch import Tensor
from trl import SyncRefModelCallback
from trl.trainer.utils import use_adapter

from ..notices import notice
from ..scoring.fingerprint import fingerprint, weights_digest, weights_of
from ..scoring.rows import FILLER, Row, spread, to_device
from ..scoring.scorer import Scorer
from ..scoring.store import ScoreStore, cache_folder, key_of
from ..scoring.support import depends_on_batch_length, has_dropout
from .ranks import in_turn
from .sharding import reshard, splits_weights

_SAVE_EVERY_SECONDS = 30
# Hashing weights takes about as long as a GPU needs to score this many pairs, whatever the model's size.
_PAIRS_THAT_PAY_FOR_HASHING = 200
_BYTES_HASHED_IN_A_MOMENT = 1 << 30
_PROBE = Row(np.arange(3, 11, dtype=np.int32), 1)


class Reference:
    """`model` is what scores: `trainer.ref_model` unwrapped, or else the policy.

    A policy with no adapter to switch off is its own reference only until it is trained, so all rows are scored ahead.
    """

    def __init__(self, trainer: Any, model: Any, scorer: Scorer) -> None:
        self.trainer = trainer
        self.model: Any = model
        self.scorer: Any = scorer
        self.device = trainer.accelerator.device
        self.is_policy = trainer.ref_model is None
        self.only_ahead = self.is_policy and not isinstance(model, PeftModel)
        self._store: ScoreStore | None = None
        self._pairs_expected = 0.0
        self._on_device: dict[bytes, Tensor] = {}
        self._saved_at = time.monotonic()
        self._moves = self._checks_next = False
        # Noise is for the policy. Without any, the mode stays, as switching it walks every module.
        self._noisy = has_dropout(model) or bool(trainer.args.neftune_noise_alpha)
        self._sample: tuple[list[Tensor], Tensor] | None = None

    def begin(self, pairs_expected: float) -> None:
        """A run or an evaluation starts. The model may have been changed since the last one."""
        self._pairs_expected = pairs_expected
        if not self.trainer.args.precompute_ref_log_probs:
            self.save()
            self._store = self._sample = None
            callbacks = self.trainer.callback_handler.callbacks
            self._moves = any(isinstance(callback, SyncRefModelCallback) for callback in callbacks)

    def between_steps(self) -> None:
        self.save(if_due=True)
        self._checks_next = True  # not now, as the callbacks that begin the step are still to run

    def log_probs(self, batch: Mapping[str, Any], rows: Sequence[Row] | None, *, in_loop: bool) -> Tensor:
        """(rows, T−1) scores for a padded batch. Under a sharding engine, all ranks must call this together.

        Outside the training and evaluation loops nothing watches the weights, so the cache is not trusted there.
        """
        if in_loop and self._checks_next and self._sample is not None and self._any_rank(self._has_moved()):
            notice("The reference's weights changed during the run, so its scores are no longer cached.")
            self._moves, self._sample = True, None
        self._checks_next = False
        remembers = self.only_ahead or (in_loop and self._remembers())
        if remembers:
            self._open()
        if rows is None or not remembers:
            if remembers:
                self._any_rank(True)
            with self._as_reference() as call:
                return self.scorer.score(call, batch, rows).log_probs
        found = self._scores(rows, may_run=not self.only_ahead)
        stored = [scores for scores in found if isinstance(scores, np.ndarray)]
        if len(stored) == len(found):
            flat = to_device(np.concatenate(stored), self.device)
        else:
            flat = torch.cat([s if isinstance(s, Tensor) else to_device(s, self.device) for s in found])
        return spread(flat, rows, batch["input_ids"].shape[1] - 1)

    def score_ahead(self, rows: Sequence[Row]) -> None:
        """Score this rank's `rows` and give the results to every rank, as they may share no disk."""
        store, rows = self._open(), [row for row in rows if row is not FILLER]
        found = [scores.cpu().numpy() if isinstance(scores, Tensor) else scores for scores in self._scores(rows, True)]
        self._on_device.clear()
        for key, scores in gather_object(list(zip(map(key_of, rows), found, strict=True))):
            if store.get(key) is None:
                store.add(key, scores)

    def save(self, *, if_due: bool = False) -> None:
        """Move new scores to the host, which waits for the device, and to the disk."""
        if self._store is None:
            return
        if self._on_device and self._has_moved():  # some of these may be the changed model's
            self._on_device.clear()
        if self._on_device:
            values = list(self._on_device.values())
            on_host = torch.cat(values).cpu().split([len(scores) for scores in values])
            for key, scores in zip(self._on_device, on_host, strict=True):
                self._store.add(key, scores.numpy())
            self._on_device.clear()
        if not if_due or time.monotonic() - self._saved_at > _SAVE_EVERY_SECONDS:
            self._store.save()
            self._saved_at = time.monotonic()

    def save_on_all_ranks(self) -> None:
        """Save in turn, so that ranks with a common disk write nothing twice, and then read each other's files."""
        in_turn(self.save, "save the reference's scores")
        if self._store is not None:
            self._store.refresh()

    def release_model(self) -> None:
        """Everything has been scored ahead, so the model's memory can go."""
        self.model = self.scorer = self.trainer.ref_model = None
        self.only_ahead = True

    def _has_moved(self) -> bool:
        return self._sample is not None and not self._sample[1].equal(_first_values(self._sample[0]))

    def _remembers(self) -> bool:
        args = self.trainer.args
        if args.precompute_ref_log_probs:
            return True
        return self._is_cacheable() and not self._moves

    def _is_cacheable(self) -> bool:
        trainer = self.trainer
        return trainer.args.reference_cache and not (trainer.has_images or depends_on_batch_length(self.model.config))

    def _scores(self, rows: Sequence[Row], may_run: bool) -> list[Any]:
        store = self._open()
        keys = [key_of(row) for row in rows]
        found: dict[bytes, Any] = {
            key: self._on_device[key] if key in self._on_device else store.get(key) for key in keys
        }
        missing = {key: row for key, row in zip(keys, rows, strict=True) if found[key] is None and row is not FILLER}
        if missing and not may_run:
            raise ValueError(
                "This batch has a pair that `precompute_ref_log_probs` did not score, and no reference model is kept. "
                "Give its data set to the trainer when that is built, pass `ref_model`, or turn that setting off."
            )
        if may_run and self._any_rank(bool(missing)):
            with self._as_reference() as call:
                scores = self.scorer.completion_log_probs(call, list(missing.values()) or [FILLER], self.device)
            self._on_device |= (new := dict(zip(missing, scores, strict=False)))
            found |= new
        return [np.zeros(1, np.float32) if found[key] is None else found[key] for key in keys]

    def _any_rank(self, answer: bool) -> bool:
        """Ranks that hold whole models each decide alone."""
        if not splits_weights(self.trainer):
            return answer
        return bool(self.trainer.accelerator.reduce(torch.tensor(float(answer), device=self.device), "sum"))

    @contextmanager
    def _as_reference(self) -> Iterator[Any]:
        call = self.trainer.model if self.is_policy else self.trainer.ref_model
        with ExitStack() as stack:
            stack.enter_context(torch.no_grad())
            stack.enter_context(self.trainer.accelerator.autocast())
            if isinstance(self.model, PeftModel):
                stack.enter_context(use_adapter(self.model, self._adapter()))
            if call.training and self._noisy:
                stack.callback(call.train)
                call.eval()
            if self._moves and self.trainer.is_fsdp_enabled:
                stack.callback(reshard, self.model)  # or a callback would find whole weights beside the policy's parts
            yield call

    def _adapter(self) -> str | None:
        return "ref" if "ref" in self.model.peft_config else None

    def _switched_off(self) -> set[str]:
        return {name for name in getattr(self.model, "peft_config", ()) if name != "ref" and self.is_policy}

    def _open(self) -> ScoreStore:
        if self._store is None:
            args = self.trainer.args
            name = self._fingerprint() if self._is_cacheable() else None
            self._store = ScoreStore(cache_folder(args.reference_cache_dir, name) if name else None)
            if not args.precompute_ref_log_probs:
                reshard(self.model)
                weights = [w for _, w in weights_of(self.model, self._switched_off(), parameters_only=True)]
                weights = [w for w in weights if w.device == weights[0].device and w.numel() and not w.is_meta]
                self._sample = (weights, _first_values(weights))
        return self._store

    def _fingerprint(self) -> str | None:
        """None where the weights cannot be hashed, or where that would cost more than the cache could save."""
        switched_off = self._switched_off()
        reshard(self.model)
        size = sum(weight.nbytes for _, weight in weights_of(self.model, switched_off))
        pays = self.device.type == "cpu" or self._pairs_expected > _PAIRS_THAT_PAY_FOR_HASHING
        digests = [weights_digest(self.model, switched_off) if pays or size < _BYTES_HASHED_IN_A_MOMENT else None]
        if splits_weights(self.trainer):
            digests = gather_object(digests)
        if None in digests:
            return None
        # Scores of a fixed row reveal what weights and settings cannot: hooks, patched code, an adapter's scale.
        with self._as_reference() as call:
            probe = self.scorer.completion_log_probs(call, [_PROBE], self.device)[0].bfloat16().tolist()
        adapter = self.model.peft_config.get("ref") if isinstance(self.model, PeftModel) else None
        return fingerprint(
            self.model,
            self.device,
            weights=digests,
            probe=probe,
            precision=self.trainer.accelerator.mixed_precision,
            adapter=[getattr(adapter, name, None) for name in ("lora_alpha", "alpha_pattern", "use_rslora")],
        )


def _first_values(weights: list[Tensor]) -> Tensor:
    """Enough to notice a callback that merges or averages weights, for a small part of the cost of a hash."""
    firsts = [weight.data[(0,) * (weight.ndim - 1)].reshape(-1)[:8] for weight in weights]
    return torch.cat(firsts).nan_to_num() if firsts else torch.empty(0)
