"""Verdicts on what an objective's z says about votes: calibration, identifiability and abstention."""

import torch

from ..objectives import Objective, Potential
from .arrays import first
from .calibration import choice_function, fitted_margin, vote_shares
from .loss_verdicts import REALS
from .verdict import Verdict

# From 1 outwards, so that the first witness is the plainest.
_TRUE_MARGINS = torch.tensor([2.0**k for k in sorted(range(-12, 13), key=abs)], dtype=torch.float64)
_WIN_SHARES = torch.tensor([0.55, 0.6, 0.7, 0.8, 0.9, 0.99], dtype=torch.float64)


def calibrated(objective: Objective) -> Verdict:
    """Whether votes drawn from the choice function at z are fitted by that same z."""
    choice = choice_function(objective)
    shares = vote_shares(choice(_TRUE_MARGINS), choice(-_TRUE_MARGINS))
    win, lose, _ = shares.T
    # Votes that all go one way bound z but do not fix it.
    telling = (win > 1e-4) & (win < 1 - 1e-4) & ((lose > 1e-4) | (objective.ties is not None))
    if not telling.any():
        return Verdict(None, "the choice function is 0 or 1 on one side at every margin tried")
    truths, shares = _TRUE_MARGINS[telling], shares[telling]
    fits = fitted_margin(objective, shares)
    source = "votes drawn from F" if isinstance(objective.shape, Potential) else "Bradley-Terry votes"
    if (i := first((fits - truths).abs() > 1e-5 * truths + 1e-7)) is not None:
        return Verdict(False, f"on {source} with true margin {truths[i]:g}, the loss is least at z = {_shown(fits[i])}")
    return Verdict(True, f"{source} give back {len(truths)} true margins from {truths.min():.2g} to {truths.max():g}")


def identifiable(objective: Objective) -> Verdict:
    """Whether the fitted z tells the win share, be it on another scale than the choice function's."""
    fits = fitted_margin(objective, vote_shares(_WIN_SHARES, 1 - _WIN_SHARES))
    if (i := first(~fits.isfinite())) is not None:
        return Verdict(False, f"for the win share {_WIN_SHARES[i]:g}, the loss is least at z = {_shown(fits[i])}")
    if (i := first(fits.diff() <= 1e-9)) is not None:
        fitted = (f"{_WIN_SHARES[k]:g} is fitted by z = {_shown(fits[k])}" for k in (i, i + 1))
        return Verdict(False, f"the win share {' and '.join(fitted)}")
    extent = f"from {_WIN_SHARES[0]:g} to {_WIN_SHARES[-1]:g}"
    return Verdict(True, f"the fitted z is finite and rises with the win share, {extent}")


def abstains(objective: Objective) -> Verdict:
    choice = choice_function(objective)
    z = torch.cat([REALS[len(REALS) // 2 :], _TRUE_MARGINS])
    sums = choice(z) + choice(-z)
    i = int(sums.round(decimals=9).argmin())
    if sums[i] < 1 - 1e-5:
        return Verdict(True, f"F(z) + F(−z) = {sums[i]:.6g} at z = {z[i]:.6g}")
    subject = "" if isinstance(objective.shape, Potential) else "with Bradley-Terry's F, as a surrogate names none, "
    return Verdict(False, f"{subject}F(z) + F(−z) is never below {sums[i]:.5g}, its value at z = {z[i]:.6g}")


def _shown(fit: torch.Tensor) -> str:
    return f"{round(fit.item(), 9) + 0.0:.6g}".replace("inf", "∞")
