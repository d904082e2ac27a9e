"""Which losses a config asks for: TRL's own, this package's objectives, or a weighted mix."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import trl
from packaging.version import Version

from ..objectives import Objective, build_objective
from ..objectives.build import OBJECTIVE_FIELDS, TRL_FIELDS, check_number, method_named, unread_field
from ..objectives.length import Product
from ..objectives.methods import METHODS
from ..objectives.modifiers import DIVERGENCES
from ..spelling import require_known

_TAKE_F_DIVERGENCE = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "exo_pair", "robust", "discopop", "sft", "udpo")
_SORTING = ("aot", "aot_unpaired")
_TAKE_SMOOTHING = ("exo_pair", "robust", "udpo", *_SORTING)
STOCK_LOSSES = tuple(
    name
    for name in (*_TAKE_F_DIVERGENCE, *_SORTING, "nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")
    if name != "udpo" or Version(trl.__version__) >= Version("1.20")
)
STOCK_BETA = 0.1
_COLUMNS = ("label_column", "margin_column", "weight_column")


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
        return self.name in (*_SORTING, "sft") if self.objective is None else self.objective.nll_weight > 0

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
    columns = {name: value for name in _COLUMNS if (value := getattr(settings, name, None))}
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
    _check_stock_options(settings, stock, given)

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
    options = _options_in_force(settings, stock) | columns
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


def _check_stock_options(settings: Any, stock: list[str], given: dict[str, Any]) -> None:
    """Raise now what TRL would raise once the model has loaded."""
    require_known("f_divergence_type", settings.f_divergence_type, DIVERGENCES)
    for name in stock:
        if settings.f_divergence_type != "reverse_kl" and name not in _TAKE_F_DIVERGENCE:
            raise ValueError(f"`f_divergence_type` is not defined for `loss_type` {name}. Remove it.")
        if settings.use_weighting and name in _SORTING:
            raise ValueError(f"`use_weighting` is not defined for `loss_type` {name}, which sorts the pairs.")
        if name == "exo_pair" and not settings.label_smoothing:
            raise ValueError("`loss_type` exo_pair needs a `label_smoothing` above 0, such as 0.001.")
        if name in ("robust", "udpo"):
            check_number("label_smoothing", settings.label_smoothing)
        if name != "sft" and settings.beta == 0:
            raise ValueError(f"`beta` is 0, so `loss_type` {name} would have no finite gradient. Set it above 0.")
        if name != "sft" and given.get("reference_free"):
            raise ValueError(f"`reference_free` is set, but `loss_type` {name} always uses a reference model.")


def _options_in_force(settings: Any, stock: list[str]) -> dict[str, Any]:
    in_force = {
        "label_smoothing": settings.label_smoothing and set(stock) & set(_TAKE_SMOOTHING),
        "ld_alpha": stock and settings.ld_alpha is not None,
        "f_divergence_type": stock and settings.f_divergence_type != "reverse_kl",
        "f_alpha_divergence_coef": stock and settings.f_divergence_type == "alpha_divergence",
        "discopop_tau": "discopop" in stock,
        "use_weighting": settings.use_weighting,
    }
    return {name: getattr(settings, name) for name, applies in in_force.items() if applies}


def _notices(settings: Any, terms: list[Term]) -> list[str]:
    names = [term.name for term in terms]
    unread = {
        "label_smoothing": not any(term.objective or term.name in _TAKE_SMOOTHING for term in terms),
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
