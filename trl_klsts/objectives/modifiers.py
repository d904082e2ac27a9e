"""LD-DPO, f-DPO and WPO for this package's objectives. TRL applies them to its own losses."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .numerics import softplus


def discount_verbose_tokens(logps: Tensor, mask: Tensor, alpha: float) -> Tensor:
    """Scale by `alpha` the tokens that lie beyond the length of the pair's shorter completion."""
    shorter = mask.sum(-1).view(2, -1).amin(0).repeat(2)
    return torch.where(mask.cumsum(-1) > shorter[:, None], alpha * logps, logps)


def on_policy_weights(logps: Tensor, mask: Tensor, log_sum_sq_probs: Tensor) -> Tensor:
    """Each pair's weight: how likely the policy is to write both completions. It carries no gradient."""
    per_token = (logps.detach() - log_sum_sq_probs).masked_fill(~mask, 0).sum(-1) / mask.sum(-1).clamp(min=1)
    return per_token.view(2, -1).sum(0).exp()


def _alpha_divergence(log_ratio: Tensor, alpha: float) -> Tensor:
    return log_ratio if alpha == 1 else torch.expm1((alpha - 1) * log_ratio) / (alpha - 1)


# f′ of the probability ratio, from its logarithm and the alpha divergence's coefficient.
DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda log_ratio, _: log_ratio,
    "forward_kl": lambda log_ratio, _: _alpha_divergence(log_ratio, 0),
    "js_divergence": lambda log_ratio, _: math.log(2) - softplus(-log_ratio),
    "alpha_divergence": _alpha_divergence,
}
