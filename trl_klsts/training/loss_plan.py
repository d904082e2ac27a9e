"""Which losses a config asks for: TRL's own, this package's objectives, or a weighted mix."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import trl

from ..objectives import Objective, build_objective
from ..objectives.build import OBJECTIVE_FIELDS, TRL_FIELDS, check_number, method_named, unread_field
from ..objectives.length import Product
from ..objectives.methods import METHODS
from ..spelling import require_known
from .batches import COLUMN_OF_SETTING
from .stock_options import SORTING, STOCK_BETA, STOCK_LOSSES, TAKE_SMOOTHING, check_stock_options, options_in_force


class DefaultBeta(float):
    """A `beta` that the user did not set. A copy of the config with another loss takes that loss's default."""


@dataclass(frozen=True)
class Term:
    """One entry of `loss_type`. Without an `objective`, TRL computes it."""

    name: str
    weight: float
    beta: float
    objective: Objective | None = None

    @property
    def needs_reference(self) -> bool:
        return self.name != "sft" if self.objective is None else not self.objective.reference_free

    @property
    def couples_pairs(self) -> bool:
        """Whether a pair's loss depends on the others in its micro-batch, by sorting or by a mean over tokens."""
        return self.name in (*SORTING, "sft") if self.objective is None else self.objective.nll_weight > 0

    def __str__(self) -> str:
        text = str(self.objective or f"{self.name}(beta={self.beta:.12g})")
        return text if self.weight == 1 else f"{self.weight:.12g} * {text}"


@dataclass(frozen=True)
class LossPlan:
    """`options` are those of TRL's settings that are in force and that the terms do not show."""

    terms: tuple[Term, ...]
    options: dict[str, Any]
    notices: tuple[str, ...]
    fields: dict[str, Any]

    @property
    def needs_reference(self) -> bool:
        # TRL reports rewards against the reference even for `sft` alone.
        return any(term.needs_reference for term in self.terms) or self.lead.objective is None

    @property
    def lead(self) -> Term:
        """The term whose rewards are logged."""
        return next((term for term in self.terms if term.name != "sft"), self.terms[0])

    @property
    def objectives(self) -> list[Objective]:
        return [term.objective for term in self.terms if term.objective is not None]

    def resolved_fields(self) -> dict[str, Any]:
        """The objective fields with defaults filled in, as far as one value holds for every term."""
        resolved = dict(self.fields)
        if len(betas := {term.beta for term in self.terms if term.name != "sft"} or {self.lead.beta}) == 1:
            resolved["beta"] = float(betas.pop())
        if len(self.objectives) == 1:
            objective = self.objectives[0]
            defaults = method_named(objective.name).defaults
            # Ties and a margin column take the place of a method's own margin.
            replaced = {"beta"} | ({"margin"} if {"label_column", "margin_column"} & set(self.options) else set())
            resolved = {name: value for name, value in defaults.items() if name not in replaced} | resolved
            if resolved.get("length_correction", "auto") == "auto":
                resolved["length_correction"] = str(objective.length_mean)
        return resolved

    def __str__(self) -> str:
        return " + ".join(map(str, self.terms)) + "".join(f", {name}={value}" for name, value in self.options.items())


def plan_losses(settings: Any, tie_share: float | None = None) -> LossPlan:
    """Resolve and check the losses of a `PPPOConfig`, or of anything with its attributes.

    `tie_share` is the training labels' share of ties, once they have been read.
    """
    names = [settings.loss_type] if isinstance(settings.loss_type, str) else list(settings.loss_type or ())
    if not names:
        raise ValueError("`loss_type` is empty. Name at least one loss.")
    for name in names:
        require_known("loss_type", name, [*METHODS, *STOCK_LOSSES])
    weights = _checked_weights(settings.loss_weights, names)
    given = {name: value for name in OBJECTIVE_FIELDS if (value := getattr(settings, name)) is not None}
    columns = {name: value for name in COLUMN_OF_SETTING if (value := getattr(settings, name, None))}
    shared = {name: getattr(settings, name) for name in TRL_FIELDS}
    if isinstance(shared["beta"], DefaultBeta):
        shared["beta"] = None
    for name in ("beta", "ld_alpha"):
        if shared[name] is not None:
            check_number(name, shared[name])
    # Older recipes spell out `reference_free: false`, which is what TRL's losses do anyway.
    if given.get("reference_free") is False and not set(names) & set(METHODS):
        del given["reference_free"]

    smoothed = bool(settings.label_smoothing)
    ours = [name for name in names if name in METHODS or (name == "sigmoid" and (given or columns or smoothed))]
    for field in given:
        if not any(field in method_named(name).fields for name in ours):
            raise unread_field(field, names)
    stock = [name for name in names if name not in ours]
    _check_columns(columns, given, stock, smoothed)
    check_stock_options(settings, stock, given)

    terms = []
    for name, weight in zip(names, weights, strict=True):
        if name in stock:
            terms.append(Term(name, weight, STOCK_BETA if shared["beta"] is None else shared["beta"]))
            continue
        method = method_named(name)
        fields = {field: value for field, value in given.items() if field in method.fields}
        # Until the labels are read, any share lets the rest of the tie settings be checked.
        share = 0.1 if tie_share is None and "tie_loss" in fields else tie_share
        objective = build_objective(name, tie_share=share, **fields, **shared)
        if "margin_column" in columns:
            if objective.ties is not None:
                raise ValueError("`margin_column` cannot be combined with ties, where `tie_threshold` is the margin.")
            objective = replace(objective, margin=0.0)
        terms.append(Term(name, weight, objective.scale if method.beta_weighs_loss else objective.beta, objective))
    options = options_in_force(settings, stock) | columns
    return LossPlan(tuple(terms), options, tuple(_notices(settings, terms)), given)


def _checked_weights(weights: Any, names: list[str]) -> list[float]:
    if weights is None:
        return [1.0] * len(names)
    numbers = isinstance(weights, list | tuple) and all(isinstance(w, Real) and math.isfinite(w) for w in weights)
    if not numbers or len(weights) != len(names) or not any(weights):
        raise ValueError(
            f"`loss_weights` needs a number for each of the {len(names)} in `loss_type`, not all 0; it is {weights!r}."
        )
    return [float(weight) for weight in weights]


def _check_columns(columns: dict[str, Any], given: dict[str, Any], stock: list[str], smoothed: bool) -> None:
    if columns and stock:
        raise ValueError(
            f"`loss_type` {stock[0]} cannot use `{next(iter(columns))}`. Votes, margins and weights work with sigmoid, "
            f"{', '.join(METHODS)}; ties with all of those but pmpo, rrhf and slic. For `sft`, set `nll_weight`."
        )
    for name in ("tie_loss", "tie_threshold"):
        if name in given and "label_column" not in columns:
            raise ValueError(f"`{name}` is set, but without `label_column` no pair is a tie.")
    if "label_column" in columns and smoothed:
        raise ValueError(
            "`label_smoothing` cannot be combined with `label_column`, whose votes already are soft labels."
        )
    if "margin_column" in columns and given.get("margin"):
        raise ValueError("Both `margin` and `margin_column` are set. Keep one.")


def _notices(settings: Any, terms: list[Term]) -> list[str]:
    names = [term.name for term in terms]
    unread = {
        "label_smoothing": not any(term.objective or term.name in TAKE_SMOOTHING for term in terms),
        "label_smoothing_factor": True,
        "discopop_tau": "discopop" not in names,
        "f_alpha_divergence_coef": settings.f_divergence_type != "alpha_divergence",
        "f_divergence_type": names == ["sft"],
        "ref_model_mixup_alpha": not settings.sync_ref_model,
        "ref_model_sync_steps": not settings.sync_ref_model,
        "precompute_ref_batch_size": not settings.precompute_ref_log_probs,
    }
    if not LossPlan(tuple(terms), {}, (), {}).needs_reference:
        unread |= {"precompute_ref_log_probs": True, "sync_ref_model": True}
    notices = [
        f"`{name}` has no effect on this run of {', '.join(names)}."
        for name, is_unread in unread.items()
        if is_unread and getattr(settings, name) != getattr(trl.DPOConfig, name)
    ]
    notices += [
        f"G={term.objective.link} of an uncorrected probability vanishes or overflows on all but very short "
        "completions. `length_correction='kl'` avoids that."
        for term in terms
        if term.objective and term.objective.link.log_scale is None and isinstance(term.objective.length_mean, Product)
    ]
    return notices
