"""Which of the theory's properties an objective has."""

from dataclasses import dataclass
from typing import Any

import torch

from ..objectives import Objective, Potential, Surrogate
from ..objectives.checks import PROBABILITIES, find_non_increase
from . import choice_verdicts, loss_verdicts, psi_verdicts
from .binary import as_loss
from .composite import lemma_y
from .unchecked import assemble
from .verdict import Verdict


@dataclass(frozen=True, repr=False)
class Inspection:
    """`refusal` is why training refuses the objective, if it does. The verdicts leave out any NLL term."""

    objective: Objective
    refusal: str | None
    proper: Verdict
    strictly_proper: Verdict
    symmetric: Verdict
    convex: Verdict
    lipschitz: Verdict
    eligible: Verdict
    calibrated: Verdict
    identifiable: Verdict
    abstains: Verdict
    link_increasing: Verdict

    @property
    def verdicts(self) -> dict[str, Verdict]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Verdict)}

    def to_dict(self) -> dict[str, Any]:
        verdicts = {name: vars(verdict).copy() for name, verdict in self.verdicts.items()}
        return {"objective": str(self.objective), "refusal": self.refusal, "verdicts": verdicts}

    def __repr__(self) -> str:
        lines = [str(self.objective)]
        lines += [f"  {name.replace('_', ' '):<16} {v.answer:<4} {v.evidence}" for name, v in self.verdicts.items()]
        if self.objective.nll_weight:
            lines.append("These verdicts are about the pairwise term. The NLL term moves the optimum as well.")
        if self.refusal:
            lines.append(f"Training refuses it: {self.refusal}")
        return "\n".join(lines)


@torch.inference_mode(False)
def inspect(objective: Objective | str = "pppo", **fields: Any) -> Inspection:
    """Judge an objective, or the one that a `loss_type` and config fields describe, even if training refuses it.

    The checks are numerical. A no comes with the numbers that show it; a yes says where it was checked.
    """
    refusal = None
    if not isinstance(objective, Objective):
        objective, refusal = assemble(objective, fields)
    elif fields:
        raise ValueError(f"Give an objective or its fields, not both: `{next(iter(fields))}` would be ignored.")
    if isinstance(objective.shape, Potential):
        verdicts = _judge_potential(objective, objective.shape)
    else:
        verdicts = _judge_surrogate(objective, objective.shape)
    falls = find_non_increase(objective.link(PROBABILITIES.log()), PROBABILITIES, "p", "G")
    rises = Verdict.unless(falls, f"G rises, {loss_verdicts.ON_PROBABILITIES}")
    return Inspection(objective, refusal, link_increasing=rises, **verdicts)


def _judge_potential(objective: Objective, potential: Potential) -> dict[str, Verdict]:
    loss = as_loss(potential)
    proper = loss_verdicts.proper(loss)
    strict = loss_verdicts.strictly_proper(loss) if proper else proper
    verdicts = {"proper": proper, "strictly_proper": strict, "symmetric": loss_verdicts.symmetric(loss)}
    if not proper:
        verdicts["eligible"] = Verdict(False, f"an eligible φ gives a proper loss, but {proper.evidence}")
        verdicts |= dict.fromkeys(("convex", "lipschitz"), Verdict(None, "an improper loss has no ψ"))
    else:
        verdicts["eligible"] = psi_verdicts.eligible_potential(potential, objective.margin)
        verdicts |= {"convex": psi_verdicts.convex(objective.psi), "lipschitz": psi_verdicts.lipschitz(objective.psi)}
    if not strict:
        undefined = Verdict(None, "only a strictly proper loss has a choice function")
        return verdicts | dict.fromkeys(("calibrated", "identifiable", "abstains"), undefined)
    return verdicts | _judge_choices(objective)


def _judge_surrogate(objective: Objective, psi: Surrogate) -> dict[str, Verdict]:
    proper, strict = loss_verdicts.properness_of_surrogate(psi)
    convex = psi_verdicts.convex(psi)
    symmetric = Verdict(None, "ψ belongs to no proper pair")
    if proper:
        pair = lemma_y(lambda p: psi(p.logit()), 0.5, str(psi))
        symmetric = loss_verdicts.symmetric(pair, "in the pair of Theorem 11 with F = σ, ")
    return {
        "proper": proper,
        "strictly_proper": strict,
        "symmetric": symmetric,
        "convex": convex,
        "lipschitz": psi_verdicts.lipschitz(psi),
        "eligible": psi_verdicts.eligible_surrogate(psi, objective.margin, convex),
    } | _judge_choices(objective)


def _judge_choices(objective: Objective) -> dict[str, Verdict]:
    return {
        "calibrated": choice_verdicts.calibrated(objective),
        "identifiable": choice_verdicts.identifiable(objective),
        "abstains": choice_verdicts.abstains(objective),
    }
