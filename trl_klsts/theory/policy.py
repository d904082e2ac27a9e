"""The policy that maximises reward less a Bregman divergence from the reference (equations 11 and 14)."""

import math
from typing import NamedTuple

import torch
from scipy.optimize import brentq
from torch import Tensor

from ..objectives import Link, Objective
from ..objectives.links import policy_link
from ..objectives.numerics import solve_increasing
from ..objectives.registry import Spec, name_of
from .arrays import Numbers, as_distribution, as_numbers, as_scalar, require

MAX_COMPLETIONS = 10_000
# The logarithms of nearly the least probability that float64 holds, and of the greatest below 1.
_NEVER, _ALWAYS = -700.0, -(2.0**-53)


class Optimum(NamedTuple):
    """rewardᵢ + `slack`ᵢ = `multiplier` + beta·[G(`policy`ᵢ) − G(referenceᵢ)].

    `multiplier` is λ, for Σπ = 1. `slack` is μ, for π ≥ 0: it is positive only where the policy is 0.
    """

    policy: Tensor
    multiplier: float
    slack: Tensor


def as_link(link: Spec) -> Link:
    """G from an objective, a `Link`, a `policy_loss` name, or a function G(p)."""
    if isinstance(link, Objective | Link):
        return link.link if isinstance(link, Objective) else link
    if isinstance(link, str):
        return policy_link(link)
    function = link
    try:
        built = Link(lambda log_p: function(log_p.exp()), name_of(function))
        built.check()
    except (AttributeError, TypeError, ValueError) as error:
        raise ValueError(f"`link` must be an increasing torch function of p, but {error}.") from None
    return built


def optimal_policy(link: Spec, reference: Numbers, rewards: Numbers, beta: float | None = None) -> Optimum:
    """The maximiser of Σπᵢ·rewardᵢ − beta·D(π‖reference) over distributions, where D has the gradient G.

    `link` is a `policy_loss` name, an increasing function G(p), or an objective. An objective brings its own
    `beta`, which is otherwise 1, and a reference-free one drops G(reference).
    """
    of_log, reference = as_link(link), as_distribution("reference", reference)
    rewards = as_numbers("rewards", rewards).detach()
    if rewards.shape != reference.shape:
        raise ValueError(f"`rewards` has the shape {tuple(rewards.shape)}, but `reference` {tuple(reference.shape)}.")
    if len(rewards) > MAX_COMPLETIONS:
        raise ValueError(f"`rewards` has {len(rewards)} entries, and the limit is {MAX_COMPLETIONS}.")
    if isinstance(link, Objective) and link.f_divergence_type != "reverse_kl":
        raise ValueError(f"`f_divergence_type` {link.f_divergence_type} gives no Bregman divergence. Remove it.")
    weight = as_scalar("beta", getattr(link, "beta", 1.0) if beta is None else beta)
    require("beta", weight, weight > 0, "above 0")

    def pull(log_p: Tensor) -> Tensor:
        return weight * of_log(log_p)

    floor, near_floor, uniform, ceiling = pull(
        rewards.new_tensor([_NEVER, _NEVER / 2, -math.log(len(rewards)), _ALWAYS])
    ).tolist()
    # Only a link that stays finite at 0 can drive a probability to exactly 0.
    reaches_zero = math.isfinite(floor) and abs(floor - near_floor) <= 1e-6 * (uniform - near_floor)
    scores = rewards
    if not getattr(link, "reference_free", False):
        require("reference", reference, (reference > 0) | reaches_zero, "above 0 for a link that is infinite at 0")
        scores = rewards + pull(reference.log().clamp(_NEVER, _ALWAYS))
    # Measuring from the best score keeps a large common reward from costing precision.
    gaps = scores - scores.max()

    def policy_at(level: float) -> Tensor:
        log_p = solve_increasing(pull, gaps + level, _NEVER, _ALWAYS)
        return log_p.exp().where(gaps + level > floor, 0)

    def excess(level: float) -> float:
        return policy_at(level).sum().item() - 1

    # The best completion's probability lies between 1/n and 1.
    if excess(uniform) >= 0:
        level = uniform
    elif excess(ceiling) <= 0:
        level = ceiling
    else:
        level = brentq(excess, uniform, ceiling, xtol=1e-15 * weight.item(), maxiter=500)
    policy = policy_at(level)
    slack = (floor - gaps - level).clamp(min=0) if reaches_zero else torch.zeros_like(policy)
    return Optimum(policy / policy.sum(), scores.max().item() - level, slack)
