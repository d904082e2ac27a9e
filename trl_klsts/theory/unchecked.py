"""Assembling an objective that `build_objective` refuses, so that its faults can be shown."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from ..objectives import Link, Objective, Potential, build_objective
from ..objectives.build import DEFAULTS, method_named
from ..objectives.checks import PROBABILITIES, REALS, find_ineligibility, refuse_unusable
from ..objectives.links import POTENTIAL_LINKS, alpha, policy_link
from ..objectives.numerics import logit_of_log
from ..objectives.potentials import POTENTIALS
from ..objectives.proper_losses import PROPER_LOSSES
from ..objectives.registry import Part, Registry
from ..objectives.surrogates import HINGE, SURROGATES
from ..objectives.ties import threshold_for
from ..spelling import require_known

_SHAPES: dict[str, Registry[Any]] = {"choice_loss": PROPER_LOSSES, "surrogate": SURROGATES, "potential": POTENTIALS}


def assemble(loss_type: str, fields: dict[str, Any]) -> tuple[Objective, str | None]:
    """The objective, and why training refuses it, if it does.

    Only a ψ or a G that breaks a condition of the theory is let through. Any other fault is raised.
    """
    try:
        return build_objective(loss_type, **fields), None
    except ValueError as error:
        refusal = error
    method = method_named(loss_type)
    given = {key: value for key, value in fields.items() if value is not None}
    values = DEFAULTS | method.defaults | given
    stand_in: dict[str, Any]
    shape: Any = next((_unchecked(_SHAPES[key], key, values) for key in method.parts if key in _SHAPES), HINGE)
    if "potential" in method.parts:
        link, is_link_sound = _potential_link(values["potential_link"], shape)
        stand_in = {"potential_link": "one_vs_rest" if link.log_scale is None else "partial_loss"}
    else:
        link, is_link_sound = _policy_link(values)
        stand_in = {"policy_loss": "binary_entropy" if link.log_scale is None else "log"}
    if is_link_sound and (shape is HINGE or _is_sound(shape)):
        raise refusal
    # Sound parts of the same kind stand in, so that every other field is resolved and checked as usual.
    others = {key: value for key, value in given.items() if key.removesuffix("_kwargs") not in method.parts}
    objective = build_objective(loss_type, **others | stand_in)
    ties = objective.ties
    if ties is not None:
        threshold = given["tie_threshold"] if "tie_threshold" in given else threshold_for(shape, given["tie_share"])
        ties = replace(ties, potential=shape, threshold=float(threshold))
    return replace(objective, shape=shape, link=link, ties=ties), str(refusal)


def alpha_loss(p: Tensor, a: float = 0.25) -> Tensor:
    return -alpha(p.log(), a)


def _unchecked(registry: Registry[Any], key: str, values: dict[str, Any]) -> Any:
    spec = alpha_loss if (key, values[key]) == ("choice_loss", "alpha") else values[key]
    return registry.build(key, spec, values.get(f"{key}_kwargs"), check=_can_be_evaluated)


def _can_be_evaluated(part: Any) -> None:
    refuse_unusable(part, *((PROBABILITIES, "p") if isinstance(part, Potential) else (REALS, "x")))


def _potential_link(name: str, potential: Potential) -> tuple[Link, bool]:
    require_known("potential_link", name, POTENTIAL_LINKS)
    link = Link(lambda log_p: POTENTIAL_LINKS[name](potential, logit_of_log(log_p)), name)
    return link, _is_sound(link)


def _policy_link(values: dict[str, Any]) -> tuple[Link, bool]:
    spec = values["policy_loss"]
    try:
        return policy_link(spec, values.get("policy_loss_kwargs")), True
    except ValueError:
        if isinstance(spec, str) and spec.isidentifier() and spec not in PROPER_LOSSES.formulas():
            raise
    loss = _unchecked(PROPER_LOSSES, "policy_loss", values)
    return Link(lambda log_p: loss.link_at_logit(logit_of_log(log_p)), str(loss)), False


def _is_sound(part: Part) -> bool:
    try:
        part.check()
    except ValueError:
        return False
    return not isinstance(part, Potential) or find_ineligibility(part.link) is None
