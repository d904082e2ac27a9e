"""Training a table of probabilities, in place of a language model, through an `Objective`."""

import torch
from torch import Tensor

from ..objectives import Objective, nll
from .arrays import Numbers, as_distribution, require
from .calibration import risk, vote_shares
from .choices import as_table
from .solvers import minimize

MAX_COMPLETIONS = 200


@torch.inference_mode(False)
def train_tabular(objective: Objective, reference: Numbers, table: Numbers) -> Tensor:
    """The policy that `objective` reaches from `reference`, given unlimited votes on every pair.

    `table[i, j]` is the probability that completion i beats completion j. Each completion is one token.
    """
    reference = as_distribution("reference", reference)
    require("reference", reference, reference > 0, "above 0")
    table = as_table(table, MAX_COMPLETIONS)
    if len(table) != len(reference):
        raise ValueError(f"`table` has {len(table)} rows, but `reference` has {len(reference)} entries.")
    first, second = torch.triu_indices(len(table), len(table), 1)
    shares = vote_shares(table[first, second], table[second, first])
    tokens = torch.cat([first, second])[:, None]
    mask = torch.ones_like(tokens, dtype=torch.bool)

    def loss(logits: Tensor) -> Tensor:
        logps = logits.log_softmax(0)[tokens]
        z = objective(logps, mask, reference.log()[tokens]).z
        total, count = nll(logps[:, 0], mask[:, 0], shares)
        return risk(objective, z, shares).mean() + objective.nll_weight * total / count.clamp(min=1e-300)

    # Where the loss has no minimum, the bounds stop the logits before a steep link overflows.
    return minimize(loss, reference.log().clamp(min=-100), bounds=[(-100, 100)] * len(table)).softmax(0)
