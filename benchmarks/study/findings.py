"""The one shape in which every part of the study reports."""

from dataclasses import dataclass, field

import numpy as np
from scipy.special import stdtrit

from trl_klsts.reports import Difference, Estimate


@dataclass(frozen=True)
class Finding:
    """One method under one condition. `differences` are from the condition's first method, which has none itself."""

    panel: str
    level: float | None
    method: str
    figures: dict[str, Estimate]
    differences: dict[str, Difference]
    tuned: dict[str, float] = field(default_factory=dict)


def mean_of(samples: np.ndarray) -> Estimate:
    """With Student's 95% interval."""
    mean = float(samples.mean())
    half = float(stdtrit(len(samples) - 1, 0.975) * samples.std(ddof=1) / len(samples) ** 0.5)
    return Estimate(mean, mean - half, mean + half)


def paired_difference(samples: np.ndarray, baseline: np.ndarray) -> Difference:
    gap = mean_of(samples - baseline)
    return Difference(gap.value, gap.low, gap.high, within_noise=gap.low <= 0 <= gap.high)
