"""Verdicts on ψ: whether it is convex, Lipschitz, and the conjugate of an eligible potential."""

import torch

from ..objectives import Potential
from ..objectives.checks import PROBABILITIES, find_ineligibility, find_non_increase
from ..objectives.numerics import Elementwise, derivative, solve_increasing
from .arrays import first
from .loss_verdicts import BESIDE, ON_PROBABILITIES, REALS
from .verdict import Verdict

_FAR = 2.0 ** torch.arange(1, 41, dtype=torch.float64)
_HALVINGS = 16


def convex(psi: Elementwise) -> Verdict:
    for points in (REALS, REALS / 32, REALS * 32):
        values = psi(points)
        for step in (40, 1):
            middle, chord = values[step:-step], (values[: -2 * step] + values[2 * step :]) / 2
            excess = ((middle - chord) / middle.abs().clamp(min=1)).nan_to_num(0, 0, 0)
            if excess[i := int(excess.argmax())] > 1e-9:
                left, centre, right = (f"ψ({points[i + k * step]:.6g})" for k in range(3))
                return Verdict(False, f"{centre} = {middle[i]:.9g} is above ({left} + {right})/2 = {chord[i]:.9g}")
    return Verdict(True, f"ψ lies below its chords, on grids out to ±{32 * REALS[-1]:g}")


def lipschitz(psi: Elementwise) -> Verdict:
    steepest = derivative(psi, REALS).abs().nan_to_num(0, 0).max().item()
    for side in (_FAR, -_FAR):
        slopes = derivative(psi, side)
        # A bounded slope can overflow on its way, as in log(1 + eˣ), so only its last finite values are judged.
        usable = (slopes.isfinite() & psi(side).isfinite()).cumprod(0).bool()
        points, slopes = side[usable], slopes[usable]
        if abs(slopes[-1]) > 1.005 * abs(slopes[-2]) and abs(slopes[-1]) > 1e-9 * steepest:
            shown = ", ".join(f"ψ′({points[i]:.6g}) = {slopes[i]:.6g}" for i in (0, -2, -1))
            return Verdict(False, f"the slope keeps growing: {shown}")
        steepest = max(steepest, slopes.abs().max().item())
    evidence = f"|ψ′| is at most {steepest:.6g} on the grid, and has stopped growing at its far ends"
    return Verdict.unless(_find_vertical_chord(psi), evidence)


def _find_vertical_chord(psi: Elementwise) -> str | None:
    """A jump or a vertical tangent, which ψ′ on a grid misses: there a chord gets ever steeper as it shrinks."""
    left, right = REALS[:-1], REALS[1:]
    at_left, at_right = psi(left), psi(right)
    slopes = []
    for _ in range(2 * _HALVINGS):
        middle = (left + right) / 2
        at_middle = psi(middle)
        go_left = (at_middle - at_left).abs() >= (at_right - at_middle).abs()
        left, at_left = left.where(go_left, middle), at_left.where(go_left, at_middle)
        right, at_right = middle.where(go_left, right), at_middle.where(go_left, at_right)
        slopes.append(((at_right - at_left) / (right - left)).abs().nan_to_num(0, 0))
    wide, narrow = slopes[_HALVINGS - 1], slopes[-1]
    exceeds_rounding = (at_right - at_left).abs() > 1e-9 * at_left.abs().clamp(min=1)
    if (i := first(exceeds_rounding & (narrow > 2 * wide.max()))) is None:
        return None
    place, width = round(left[i].item(), 9) + 0.0, right[i] - left[i]
    return (
        f"ψ jumps or is vertical at {place:.6g}: its chord there has slope {wide[i]:.6g} over a width of "
        f"{width * 2**_HALVINGS:.3g}, and {narrow[i]:.6g} over {width:.3g}"
    )


def eligible_potential(potential: Potential, margin: float) -> Verdict:
    if problem := find_non_increase(potential.link(PROBABILITIES), PROBABILITIES, "p", "H"):
        return Verdict(False, f"φ is not strictly convex: {problem}")

    def find_fault(lowered_by: float) -> str | None:
        return find_ineligibility(lambda p: potential.link(p + BESIDE) - lowered_by)

    # By Lemma 19 a margin is part of the loss: it lowers H by that much.
    if problem := find_fault(margin):
        if margin and find_fault(0) is None:
            problem = f"φ is, but not with the margin {margin:g} taken off H (Lemma 19): {problem}"
        return Verdict(False, problem)
    return Verdict(True, f"φ is strictly convex and H(½+δ) + H(½−δ) ≥ 0, {ON_PROBABILITIES}")


def eligible_surrogate(psi: Elementwise, margin: float, is_convex: Verdict) -> Verdict:
    """ψ is the conjugate of an eligible potential if its slope is a choice function that spans (0, 1)."""
    if not is_convex:
        return Verdict(False, f"ψ is the conjugate of no potential: {is_convex.evidence}")

    def slope(z: torch.Tensor) -> torch.Tensor:
        return derivative(psi, margin + z)

    z, name = REALS[len(REALS) // 2 :], f"F(z) = ψ′(z + {margin:g})" if margin else "F = ψ′"
    for shown, values in {"F(−z)": slope(-z), "F(z) + F(−z)": slope(z) + slope(-z)}.items():
        if (i := first((values < -1e-9) | (values > 1 + 1e-9))) is not None:
            return Verdict(False, f"{name} is no choice function: {shown} = {values[i]:.6g} at z = {z[i]:.6g}")
    p = PROBABILITIES[::10]
    # Where the slope overflows to NaN it is far out, and counts as 0 on the left and 1 on the right.
    roots = solve_increasing(lambda u: (s := slope(u.sinh())).where(~s.isnan(), (u > 0).double()), p, -20.0, 20.0)
    if (missed := p[~((slope(roots.sinh()) - p).abs() < 1e-6)]).numel():
        return Verdict(False, f"{name} must take every value in (0, 1), but misses {missed[len(missed) // 2]:.6g}")
    return Verdict(True, f"{name} spans (0, 1) and F(z) + F(−z) ≤ 1, so ψ is the conjugate of an eligible φ")
