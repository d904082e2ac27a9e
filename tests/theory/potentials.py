"""Seeded random eligible potentials, of which the package is told nothing but φ."""

import numpy as np
import torch

from trl_klsts.objectives.learned import PiecewisePotential

SEEDS = range(6)


def tensor(values):
    return torch.tensor(np.asarray(values), dtype=torch.float64)


def random_potential(seed, symmetric=False):
    """A mix of convex terms. The last two are not symmetric, and each has H(½+δ) + H(½−δ) ≥ 0."""
    rng = np.random.default_rng(seed)
    entropy, square, power, skew, tilt = rng.uniform(0.1, 1, 5) * [seed % 2, 1, 1, not symmetric, not symmetric]
    q, k = rng.uniform(1.3, 3), rng.uniform(0.5, 2)

    def phi(p):
        even = (
            entropy * (p * p.log() + (1 - p) * torch.log1p(-p)) + square * p * (p - 1) + power * (p**q + (1 - p) ** q)
        )
        return even + skew * ((k * (p - 0.5)).exp() - k * p) + 0.3 * tilt * p

    return phi


def random_piecewise(seed):
    """An odd logit, lowered by a constant so that F abstains."""
    rng = np.random.default_rng(seed)
    margins, logits = rng.uniform(0.2, 1.5, (2, 4)).cumsum(1)
    margins, logits = (np.concatenate([-side[::-1], side]) for side in (margins, logits))
    return PiecewisePotential(margins.tolist(), (logits - 0.3 * (seed % 2)).tolist())
