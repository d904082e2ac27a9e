"""`PPPOTrainer`: TRL's `DPOTrainer` with this package's objectives, scoring and data. It holds no formula."""

import copy
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import is_peft_model, tqdm
from datasets import Dataset, IterableDataset
from peft import PeftConfig, PeftModel
from torch import Tensor
from transformers import (
    BitsAndBytesConfig,
    EvalPrediction,
    PreTrainedModel,
    PreTrainedTokenizerBase,
    ProcessorMixin,
    TrainerCallback,
)
from trl import DPOConfig
from trl.trainer.dpo_trainer import DataCollatorForPreference
from trl.trainer.utils import global_then_local_main_first

from .config import PPPOConfig
from .data import Audit, prepare_pairs, shared_prompts
from .notices import notice
from .scoring.scorer import Scorer
from .scoring.support import has_dropout, packing_obstacle
from .training.batch_loss import batch_loss
from .training.batches import (
    COLUMN_OF_SETTING,
    CollatorWithColumns,
    model_inputs,
    pair_count,
    read_pairs,
    rows_of,
)
from .training.loading import order_by_prompt
from .training.loops import LOSS_PART, PassLoops
from .training.loss_plan import LossPlan, plan_losses
from .training.passes import Pass, Planner, has_only_data_parallel_ranks
from .training.reference import Reference
from .training.reference_model import Deferred, choose_reference, is_sharded
from .training.saving import Saving
from .training.scored_pairs import ScoredPairs
from .training.tally import Tally

_TEXT_ONLY_SETTINGS = (
    *COLUMN_OF_SETTING,
    "precompute_ref_log_probs",
    "max_prompt_length",
    "max_completion_length",
    "chat_template",
    "dataset_columns",
)


class PPPOTrainer(Saving, PassLoops):
    """A drop-in `DPOTrainer`, which documents the arguments. `ref_model` may also be a model's name or path.

    `loss_plan` is the resolved objective, and `audits` has the counts for each data set by its name.
    """

    _tag_names = ["trl", "dpo", "trl-klsts"]

    def __init__(
        self,
        model: str | PreTrainedModel | PeftModel,
        ref_model: str | PreTrainedModel | None = None,
        args: DPOConfig | None = None,
        data_collator: Callable[..., Any] | None = None,
        train_dataset: Dataset | IterableDataset | None = None,
        eval_dataset: Dataset | IterableDataset | dict[str, Dataset | IterableDataset] | None = None,
        processing_class: PreTrainedTokenizerBase | ProcessorMixin | None = None,
        compute_metrics: Callable[[EvalPrediction], dict] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        optimizers: tuple[torch.optim.Optimizer | None, torch.optim.lr_scheduler.LambdaLR | None] = (None, None),
        quantization_config: BitsAndBytesConfig | None = None,
        peft_config: PeftConfig | None = None,
    ) -> None:
        if args is None:
            name = model if isinstance(model, str) else model.config.name_or_path
            args = PPPOConfig(f"{os.path.basename(name.rstrip('/')) or 'model'}-DPO")
        elif not isinstance(args, PPPOConfig):
            args = PPPOConfig.from_dpo_config(args)
        args.logging_nan_inf_filter = False  # It waits for the GPU at each micro-batch, to hide what now stops the run.
        self.audits: dict[str, Audit] = {}
        self.loss_plan = plan_losses(args)
        needs_reference = self.loss_plan.needs_reference
        scored_ahead = needs_reference and args.precompute_ref_log_probs
        if scored_ahead and isinstance(train_dataset, IterableDataset):
            raise ValueError("`precompute_ref_log_probs` cannot score a stream ahead. Turn it off.")
        # Only TRL's collator is sure to make the same rows again, which is how their scores are found.
        keeps_no_reference = scored_ahead and (
            data_collator is None or type(data_collator) is DataCollatorForPreference
        )
        if needs_reference:
            reference = choose_reference(model, ref_model, args, peft_config, keeps_no_reference)
        else:
            if ref_model is not None:
                notice("`ref_model` is not used: the objective is reference-free.")
            reference = Deferred()

        # These are checked and carried out here, for objectives that TRL does not know.
        taken_over = {"precompute_ref_log_probs": False, "f_divergence_type": "reverse_kl"}
        with _replaced(args, **taken_over, sync_ref_model=args.sync_ref_model and needs_reference):
            super().__init__(
                model,
                reference,
                args,
                data_collator,
                train_dataset,
                eval_dataset,
                processing_class,
                compute_metrics,
                callbacks,
                optimizers,
                quantization_config,
                peft_config,
            )
        self.f_divergence_type, self.precompute_ref_logps = args.f_divergence_type, scored_ahead
        self.has_images = self._is_vision_dataset
        for setting in _TEXT_ONLY_SETTINGS:
            if self.has_images and getattr(args, setting):
                raise ValueError(f"`{setting}` works on text data only, and this data set has images.")
        self._follow_loss_settings()
        notice(f"Objective: {self.loss_plan}")
        self._set_up_scoring()
        if scored_ahead:
            self._score_references_ahead(release=keeps_no_reference and ref_model is None)

    @property
    def ref_model(self) -> Any:
        return self._ref_model

    @ref_model.setter
    def ref_model(self, model: Any) -> None:
        self._ref_model = model.make(self.model) if isinstance(model, Deferred) else model
        if model is not None and getattr(self, "scorer", None) is not None:  # replaced after construction
            self.reference = self._make_reference()

    def _prepare_dataset(self, dataset: Any, processing_class: Any, args: PPPOConfig, dataset_name: str) -> Any:
        with global_then_local_main_first():
            dataset, audit = prepare_pairs(dataset, processing_class, args, dataset_name)
        notice(str(audit))
        if "train" in self.audits and (shared := shared_prompts(self.audits["train"], audit)):
            notice(f"{shared} prompt(s) of the {dataset_name} set are also in the training set.")
        self.audits.setdefault(dataset_name, audit)
        return dataset

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns: list[str] = list(dict.fromkeys([*self._signature_columns, *self._pair_columns()]))

    def _pair_columns(self) -> list[str]:
        return [column for setting, column in COLUMN_OF_SETTING.items() if getattr(self.args, setting)]

    def _follow_loss_settings(self) -> LossPlan:
        """Callbacks written for TRL schedule the loss by assigning to these attributes of the trainer."""
        live = {
            "beta": self.beta,
            "loss_type": list(self.loss_types),
            "loss_weights": list(self.loss_weights),
            "label_smoothing": self.label_smoothing,
        }
        if live != getattr(self, "_planned_for", None):
            settings = copy.copy(self.args)
            vars(settings).update(live)
            tie_share = self.audits["train"].tie_share if "train" in self.audits else None
            self.loss_plan, self._planned_for = plan_losses(settings, tie_share or 0.0), live
        return self.loss_plan

    def _set_up_scoring(self) -> None:
        obstacle = self._packing_obstacle()
        if self.args.packing and obstacle:
            notice(f"Packing is off, because {obstacle}. Batches are padded, as in TRL.")
        self.scorer = self._make_scorer(self.model, obstacle)
        self.reference = self._make_reference() if self.loss_plan.needs_reference else None
        self.tallies = {"train": Tally(), "eval": Tally()}
        # A subclass's own step may change a batch or add a term for each, so it gets them as they were collated.
        steps = ("compute_loss", "_compute_loss", "training_step", "prediction_step")
        plain = all(getattr(type(self), step) is getattr(PPPOTrainer, step) for step in steps)
        self.planners = {
            purpose: Planner(self.accelerator, self.scorer.pad_token_id, merges and plain and self.scorer.packed, plain)
            for purpose, merges in {"train": True, "eval": True, "as collated": False}.items()
        }
        if columns := self._pair_columns():
            allows_ties = all(objective.ties for objective in self.loss_plan.objectives)
            self.data_collator: Any = CollatorWithColumns(self.data_collator, columns, allows_ties)

    def _packing_obstacle(self) -> str | None:
        obstacles = {
            "the data has images": self.has_images,
            "the mixture-of-experts auxiliary loss counts shared tokens once for each row": self.aux_loss_enabled,
            "rows would share their dropout or NEFTune noise": self.args.neftune_noise_alpha or has_dropout(self.model),
        }
        return next((reason for reason, applies in obstacles.items() if applies), self._layout_obstacle(self.model))

    def _layout_obstacle(self, model: Any) -> str | None:
        if not has_only_data_parallel_ranks(self.accelerator):
            return "tensor, context and sequence parallelism depend on the layout of the rows"
        if self.args.torch_compile or self.accelerator.state.dynamo_plugin.backend != "NO":
            return "every pass would be compiled anew"
        return packing_obstacle(model)

    def _make_scorer(self, model: Any, obstacle: str | None) -> Scorer:
        packed = self.args.packing and obstacle is None
        return Scorer(model, packed, self._tokenizer.pad_token_id, self.args.pad_to_multiple_of)

    def _make_reference(self) -> Reference:
        model = self.model if self.ref_model is None else self.accelerator.unwrap_model(self.ref_model)
        return Reference(self, model, self._make_scorer(model, self._layout_obstacle(model)))

    def _score_references_ahead(self, release: bool) -> None:
        assert self.reference is not None
        self.reference.begin(float("inf"))
        evaluated = self.eval_dataset if isinstance(self.eval_dataset, dict) else {"eval": self.eval_dataset}
        self._precompute_ref_logps(self.train_dataset, "train", self.args.per_device_train_batch_size)
        for name, dataset in evaluated.items():
            if dataset is not None:
                self._precompute_ref_logps(dataset, name, self.args.per_device_eval_batch_size)
        if release and self.ref_model is not None:
            self.reference.release_model()

    def _precompute_ref_logps(self, dataset: Any, name: str, batch_size: int) -> Any:
        assert self.reference is not None
        if isinstance(dataset, IterableDataset):
            raise ValueError(f"`precompute_ref_log_probs` cannot score the {name} stream ahead. Turn it off.")
        if is_sharded(self.args) and self.ref_model is None and is_peft_model(self.model):
            notice(f"The sharded model cannot run yet, so the {name} set's references are scored as batches come.")
            return dataset
        batch_size = self.args.precompute_ref_batch_size or batch_size
        with _replaced(self.args, dataloader_drop_last=False):
            loader = self._get_dataloader(dataset, "Reference", batch_size, order_by_prompt)
        batches = tqdm(loader, desc=f"Scoring the reference on the {name} set", disable=self.args.disable_tqdm)
        with torch.random.fork_rng(devices=[]):  # a loader draws a seed, which must not move the training order
            for window in self.evaluation_windows(iter(batches), batch_size):
                for work in filter(None, window.passes):
                    self.reference.score_ahead(rows_of(work.pairs or []))
        self.reference.save_on_all_ranks()
        return dataset

    def _compute_loss(self, model: Any, inputs: dict[str, Any], return_outputs: bool) -> Any:
        plan, in_loop = self._follow_loss_settings(), self.current_pass is not None
        mode = "train" if self.model.training else "eval"
        work = self.current_pass or Pass([range(pair_count(inputs))])
        pairs = work.pairs or read_pairs(inputs)
        rows, batch = rows_of(pairs) if pairs else None, model_inputs(inputs)
        scores = self.scorer.score(
            model,
            batch,
            rows,
            with_prompts=any(objective.nll_covers_prompt for objective in plan.objectives),
            **{"output_router_logits": True} if self.aux_loss_enabled else {},
        )
        ref_logps = self.reference.log_probs(batch, rows, in_loop=in_loop) if self.reference else None

        groups = work.groups
        if mode == "eval" and in_loop and any(term.couples_pairs for term in plan.terms):
            groups = [range(index, index + 1) for group in groups for index in group]  # so batch size cannot matter
        scale = self.pair_scale if in_loop and mode == "train" else 1 / max(sum(map(len, groups)), 1)
        # These small tensors are read twice, which activation offloading does not allow.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
            scored = ScoredPairs.of(inputs, scores, ref_logps)
            scored = scored if self.state.global_step else scored.with_exact_start()
            loss = 0 * scores.log_probs[:, :0].sum()  # a pass with no pairs still has to run backward
            for group in groups:
                result = batch_loss(self, plan, scored.select(group))
                if self.aux_loss_enabled:
                    assert scores.aux_loss is not None
                    result.metrics["aux_loss"] = (scores.aux_loss * len(group), len(group))
                    result.parts["aux"] = (self.router_aux_loss_coef * scores.aux_loss * len(group), len(group))
                loss = loss + scale * len(group) * result.loss
                parts = {LOSS_PART + name: part for name, part in result.parts.items() if mode == "eval"}
                self.tallies[mode].add(result.metrics | parts)
        if in_loop and mode == "train":
            self.watch(loss, scores.log_probs)
        if not return_outputs:
            return loss
        with torch.no_grad():
            return loss, model(**{key: value for key, value in batch.items() if key != "completion_mask"})


@contextmanager
def _replaced(settings: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(settings, name) for name in values}
    vars(settings).update(values)
    try:
        yield
    finally:
        vars(settings).update(before)
