"""Resampling prompts. Every model on one held-out set meets the same resamples, so differences are paired."""

from typing import NamedTuple

import numpy as np
import xxhash

from .figures import statistics
from .pairs import Labels, Scores

RESAMPLES = 2000
_CELLS_AT_ONCE = 1 << 22


class Resampled(NamedTuple):
    """One run's figure. `prompts` is how many count towards it, and `labels_digest` tells held-out sets apart."""

    value: float
    replicates: np.ndarray
    prompts: int
    labels_digest: str


def resample(scores: Scores, labels: Labels) -> dict[str, Resampled]:
    """Each figure that is defined here. Pairs on one prompt are not independent, so they are drawn together."""
    found = dict(statistics(scores, labels))
    prompts, prompt_of_pair = np.unique(labels.prompts, return_inverse=True)
    terms = np.hstack([statistic.terms for statistic in found.values()])
    by_prompt = np.zeros((len(prompts), terms.shape[1]))
    np.add.at(by_prompt, prompt_of_pair, terms)
    ends = np.cumsum([statistic.terms.shape[1] for statistic in found.values()])[:-1]
    parts = zip(found, np.split(by_prompt, ends, 1), np.split(_resampled_sums(by_prompt), ends, 1), strict=True)
    digest = xxhash.xxh3_64_hexdigest(labels.prompts.tobytes() + labels.shares.tobytes())
    figures = {}
    with np.errstate(invalid="ignore", divide="ignore"):  # a mean over no pairs is undefined
        for name, own, sums in parts:
            of_sums = found[name].of_sums
            if np.isfinite(value := float(of_sums(own.sum(0)))):
                figures[name] = Resampled(value, of_sums(sums), int(np.count_nonzero(own[:, 0])), digest)
    return figures


def _resampled_sums(by_prompt: np.ndarray) -> np.ndarray:
    count, rng = len(by_prompt), np.random.default_rng(0)
    at_once = max(_CELLS_AT_ONCE // count, 1)
    sums = []
    for start in range(0, RESAMPLES, at_once):
        rows = min(at_once, RESAMPLES - start)
        draws = rng.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
        sums.append(np.bincount(draws.ravel(), minlength=rows * count).reshape(rows, count) @ by_prompt)
    return np.vstack(sums)
