"""95% intervals that hold both kinds of noise: which prompts were held out, and which seeds were drawn."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from .bootstrap import Resampled
from .figures import Figure

# Below this, a bootstrap mostly reports the luck of its sample.
LEAST_PROMPTS = 10


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds. `low` and `high` are None where too few prompts count towards it."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Difference(Estimate):
    """`like_for_like` is False where a reference-free reward is held against one with a reference."""

    within_noise: bool = True
    like_for_like: bool = True


def estimate(figure: Figure, seeds: Sequence[Resampled]) -> Estimate:
    value, variance, t = _mean_and_noise(seeds)
    if t is None:
        return Estimate(value)
    if figure.is_share and (variance or value in (0, 1)):
        # Wilson's interval, which unlike ± keeps a width at 0% and 100%, for the sample size that has this variance.
        pull = t**2 * (variance / (value * (1 - value)) if 0 < value < 1 else 1 / seeds[0].prompts)
        centre, half = value + pull / 2, float(np.sqrt(pull * value * (1 - value) + pull**2 / 4))
        return Estimate(value, max((centre - half) / (1 + pull), 0.0), min((centre + half) / (1 + pull), 1.0))
    half = t * variance**0.5
    return Estimate(value, float(max(value - half, figure.bounds[0])), float(min(value + half, figure.bounds[1])))


def difference(figure: Figure, pairs: Sequence[tuple[Resampled, Resampled]], like_for_like: bool = True) -> Difference:
    """The first of each pair minus the second, prompt for prompt and seed for seed."""
    if any(first.labels_digest != second.labels_digest for first, second in pairs):
        raise ValueError("These figures come from different held-out pairs, so their difference cannot be paired.")
    gaps = [a._replace(value=a.value - b.value, replicates=a.replicates - b.replicates) for a, b in pairs]
    value, variance, t = _mean_and_noise(gaps)
    if t is None:
        return Difference(value, like_for_like=like_for_like)
    half = t * variance**0.5
    most = 1.0 if figure.is_share else figure.bounds[1] - figure.bounds[0]
    return Difference(
        value, max(value - half, -most), min(value + half, most), abs(value) <= half + 1e-9, like_for_like
    )


def _mean_and_noise(seeds: Sequence[Resampled]) -> tuple[float, float, float | None]:
    """The mean, its variance, and Student's t at the Welch-Satterthwaite degrees of freedom."""
    values, prompts = np.array([seed.value for seed in seeds]), min(seed.prompts for seed in seeds)
    mean = float(values.mean())
    if prompts < LEAST_PROMPTS:
        return mean, 0.0, None
    replicates = np.mean([seed.replicates for seed in seeds], 0)
    of_prompts = float(replicates[np.isfinite(replicates)].var()) * prompts / (prompts - 1)
    of_seeds = float(values.var(ddof=1)) / len(values) if len(values) > 1 else 0.0
    variance = of_prompts + of_seeds
    spread = of_prompts**2 / (prompts - 1) + of_seeds**2 / max(len(values) - 1, 1)
    return mean, variance, float(stdtrit(variance**2 / spread if spread else prompts - 1, 0.975))
