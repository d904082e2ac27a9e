"""The figures that can be compared between objectives. None changes if a pair's sides and label are swapped.

Each is a function of sums over pairs, so that resampling prompts is one matrix product.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from .pairs import Labels, Scores, lead


class Figure(NamedTuple):
    """`better` is 1 where more is better, −1 where less is, and 0 where neither is."""

    title: str
    meaning: str
    better: int = 0
    is_share: bool = False
    bounds: tuple[float, float] = (-np.inf, np.inf)
    of_own_reward: bool = True


FIGURES = {
    "accuracy": Figure("Own reward", "Decisive pairs that the objective's own z ranks as the label does.", 1, True),
    "ratio_accuracy": Figure(
        "Log-ratio",
        "The same, ranking by the gain in log-probability over the untrained model: what training added.",
        1,
        True,
        of_own_reward=False,
    ),
    "likelihood_accuracy": Figure(
        "Likelihood",
        "The same, ranking by log-probability per token: what the model now finds more likely.",
        1,
        True,
        of_own_reward=False,
    ),
    "calibration_error": Figure(
        "Calibration error",
        "Mean gap between predicted and observed win rates, over five bands of confidence.",
        -1,
        bounds=(0, 1),
    ),
    "brier": Figure("Brier score", "Mean squared error of P(win). A coin scores 0.25.", -1, bounds=(0, 1)),
    "log_likelihood": Figure(
        "Log-likelihood", "Of a vote that is no tie, in nats. A coin scores −0.693.", 1, bounds=(-np.inf, 0)
    ),
    "three_way_log_likelihood": Figure(
        "Three-way log-likelihood", "Of a vote for win, lose or tie, in nats.", 1, bounds=(-np.inf, 0)
    ),
    "predicted_ties": Figure("Predicted ties", "Mean P(tie), to hold against the labels' share of ties.", 0, True),
    "shorter_won_accuracy": Figure("Shorter won", "Own-reward accuracy where the shorter answer won.", 1, True),
    "longer_won_accuracy": Figure("Longer won", "Own-reward accuracy where the longer answer won.", 1, True),
    "length_correlation": Figure(
        "Reward-length correlation", "Within pairs. Above 0, the reward favours the longer answer.", bounds=(-1, 1)
    ),
    "chosen_logp_change": Figure(
        "Chosen log p", "Mean change of the winning answer's log-probability, in nats.", of_own_reward=False
    ),
    "rejected_logp_change": Figure("Rejected log p", "The same for the losing answer.", of_own_reward=False),
    "chosen_fell": Figure(
        "Chosen fell", "Winning answers whose log-probability went down.", 0, True, of_own_reward=False
    ),
}
_CONFIDENCE_EDGES = np.array([0.6, 0.7, 0.8, 0.9])
# In nats. Two passes over one model differ by this much, and the sign of that is no preference.
_ROUNDING = 1e-3
# As in the training log: some choice functions reach exactly 0, and one such pair should not hide the rest.
_LEAST_PROBABILITY = 1e-12


class Statistic(NamedTuple):
    """`terms` has a row for each pair, led by how much it counts. `of_sums` maps their sums, on the last axis."""

    terms: np.ndarray
    of_sums: Callable[[np.ndarray], np.ndarray]


def statistics(scores: Scores, labels: Labels) -> Iterator[tuple[str, Statistic]]:
    """Those of `FIGURES` that these scores allow."""
    winner, longer = labels.winner, lead(scores.lengths)
    yield "likelihood_accuracy", _accuracy(lead(scores.logps / np.maximum(scores.lengths, 1)), winner)
    if scores.z is not None and scores.rewards is not None:
        yield "accuracy", _accuracy(scores.z, winner)
        yield "shorter_won_accuracy", _accuracy(scores.z, winner * (winner * longer < 0))
        yield "longer_won_accuracy", _accuracy(scores.z, winner * (winner * longer > 0))
        yield "length_correlation", _correlation(lead(scores.rewards), longer)
    if scores.start_logps is not None:
        gains = scores.logps - scores.start_logps
        gains = gains * (np.abs(gains) > _ROUNDING)
        won, lost = np.where(winner > 0, gains.T, gains.T[::-1])
        yield "ratio_accuracy", _accuracy(lead(gains), winner)
        yield "chosen_logp_change", _mean(won, winner != 0)
        yield "rejected_logp_change", _mean(lost, winner != 0)
        yield "chosen_fell", _mean(won < 0, winner != 0)
    if scores.probabilities is not None:
        yield from _of_probabilities(scores.probabilities, labels.shares)


def reliability(probabilities: np.ndarray, shares: np.ndarray) -> list[dict[str, float]]:
    """For each band of confidence that has votes: their number, and the favourite's predicted and observed win rate."""
    sums = _bands(*_two_way(probabilities, shares)).sum(0)
    return [
        {"votes": float(votes), "predicted": float(predicted / votes), "observed": float(observed / votes)}
        for votes, predicted, observed in sums.T
        if votes
    ]


def _of_probabilities(probabilities: np.ndarray, shares: np.ndarray) -> Iterator[tuple[str, Statistic]]:
    p, won, votes = _two_way(probabilities, shares)
    _, predicted, observed = _bands(p, won, votes).swapaxes(0, 1)
    gaps = np.column_stack([votes, predicted - observed])
    yield "calibration_error", Statistic(gaps, lambda sums: np.abs(sums[..., 1:]).sum(-1) / sums[..., 0])
    yield "brier", _mean(won * (1 - p) ** 2 + (1 - won) * p**2, votes)
    yield "log_likelihood", _mean(won * _log(p) + (1 - won) * _log(1 - p), votes)
    if probabilities.shape[1] == 3:
        yield "three_way_log_likelihood", _mean((shares * _log(probabilities)).sum(1), np.ones_like(p))
        yield "predicted_ties", _mean(probabilities[:, 2], np.ones_like(p))


def _two_way(probabilities: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Given that a vote is no tie: P(win), the observed share of wins, and the share of votes that this leaves."""

    def win_share(outcomes: np.ndarray) -> np.ndarray:
        decided = outcomes[:, :2].sum(1)
        return np.divide(outcomes[:, 0], decided, out=np.full(len(decided), 0.5), where=decided > 0)

    return win_share(probabilities), win_share(shares), shares[:, :2].sum(1)


def _bands(p: np.ndarray, won: np.ndarray, votes: np.ndarray) -> np.ndarray:
    """(pairs, 3, bands): each pair's votes, and the favourite's predicted and observed wins, in its own band."""
    confidence, favourite_won = np.maximum(p, 1 - p), 0.5 + np.sign(p - 0.5) * (won - 0.5)
    in_band = np.eye(len(_CONFIDENCE_EDGES) + 1)[np.digitize(confidence, _CONFIDENCE_EDGES)]
    return np.column_stack([votes, votes * confidence, votes * favourite_won])[:, :, None] * in_band[:, None]


def _accuracy(margin: np.ndarray, winner: np.ndarray) -> Statistic:
    """A margin of 0 is a guess, and gets half a point."""
    return _mean((1 + np.sign(margin) * winner) / 2, winner != 0)


def _mean(values: np.ndarray, weights: np.ndarray) -> Statistic:
    return Statistic(np.column_stack([weights, weights * values]), lambda sums: sums[..., 1] / sums[..., 0])


def _correlation(x: np.ndarray, y: np.ndarray) -> Statistic:
    """Pearson's r over every pair in both orders, where the means are 0."""
    x = x / (np.abs(x).max() or 1)  # a steep link's rewards would overflow when squared
    terms = np.column_stack([np.ones_like(x), x * y, x * x, y * y])
    return Statistic(terms, lambda sums: sums[..., 1] / np.sqrt(sums[..., 2] * sums[..., 3]))


def _log(p: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(p, _LEAST_PROBABILITY))
