"""Utilities and a choice function for a table of choice probabilities (Theorem 6)."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import isotonic_regression, linprog
from torch import Tensor

from .arrays import Numbers, as_numbers
from .choices import as_table, ranks
from .verdict import Verdict

MAX_ALTERNATIVES = 30


@dataclass(frozen=True)
class Representation:
    """p(i ≻ j) ≈ F(uᵢ − uⱼ), off by at most `error`. F takes the values `probabilities` at `margins`."""

    utilities: Tensor
    margins: Tensor
    probabilities: Tensor
    error: float
    exact: Verdict

    def choice(self, z: Numbers) -> Tensor:
        """F, linear between the margins that the table shows and level beyond them."""
        return torch.as_tensor(np.interp(as_numbers("z", z).detach(), self.margins, self.probabilities))


def fit_representation(table: Numbers) -> Representation:
    """Find u and a strictly increasing F that give `table` exactly, or else say which of its entries forbid that.

    A finite table leaves u much freedom. The mean log-odds are kept if they serve, so Bradley-Terry tables return
    their log-strengths. They are also kept if nothing serves, with the non-decreasing F of least squared error.
    """
    p = as_table(table, MAX_ALTERNATIVES)
    logits = p.logit(eps=1e-12)
    utilities = (logits - logits.T).mean(1) / 2
    conflict = None
    if not _difference_ranks(utilities).equal(ranks(p)):
        ordered, conflict = _order_preserving_utilities(p)
        utilities = ordered if conflict is None else utilities
    groups = _difference_ranks(utilities)
    counts = groups.flatten().bincount()
    margins, means = (groups.flatten().bincount(v.flatten()) / counts for v in (utilities[:, None] - utilities, p))
    # Isotonic regression preserves order between its inputs, and with it F(z) + F(−z) ≤ 1.
    probabilities = torch.from_numpy(isotonic_regression(means.numpy(), weights=counts.numpy()).x)
    error = (probabilities[groups] - p).abs().max().item()
    exact = Verdict.unless(conflict, "the differences of utility are ordered just as the probabilities are")
    return Representation(utilities, margins, probabilities, error, exact)


def _difference_ranks(utilities: Tensor) -> Tensor:
    return ranks(utilities[:, None] - utilities, 1e-9)


def _order_preserving_utilities(p: Tensor) -> tuple[Tensor, str | None]:
    """Solve (29) as a linear program: widen the least gap between the differences of distinct probabilities."""
    n, order = len(p), p.flatten().argsort().numpy()
    differences = np.eye(n)[order // n] - np.eye(n)[order % n]
    rises = np.diff(ranks(p).flatten().numpy()[order]) > 0
    constraints = np.column_stack([-np.diff(differences, axis=0), rises])
    solution = linprog(
        np.append(np.zeros(n), -1),
        A_ub=constraints[rises],
        b_ub=np.zeros(rises.sum()),
        A_eq=constraints[~rises],
        b_eq=np.zeros((~rises).sum()),
        bounds=[(-1000, 1000)] * n + [(None, 1)],
    )
    if not solution.success:
        raise RuntimeError(f"The linear program for the utilities failed: {solution.message}")
    utilities = torch.from_numpy(solution.x[:n] - solution.x[:n].mean())
    if solution.x[n] > 1e-6:
        return utilities, None
    # The comparisons with a multiplier are the ones that add up to 0 > 0.
    multipliers = np.zeros(len(rises))
    multipliers[rises], multipliers[~rises] = solution.ineqlin.marginals, solution.eqlin.marginals

    used = np.flatnonzero(abs(multipliers) > 1e-9).tolist()

    def show(place: int) -> str:
        return f"p(y{order[place] // n}≻y{order[place] % n})"

    clashing = [f"{show(k)} {'<' if rises[k] else '='} {show(k + 1)}" for k in used]
    return utilities, f"no utilities satisfy all of {', '.join(clashing)}"
