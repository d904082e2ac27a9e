import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit
from scipy.stats import cauchy

from tests.theory.potentials import SEEDS, tensor
from trl_klsts import theory
from trl_klsts.objectives import build_objective

GRID = np.linspace(-4, 4, 81)


def heavy_tailed(z):
    return cauchy.cdf(3 * z)


def votes(choice, count, seed):
    rng = np.random.default_rng(seed)
    z, draw = rng.normal(0, 2, count), rng.random(count)
    win, decisive = draw < choice(z), draw < choice(z) + choice(-z) + 1e-12
    return z, np.stack([win, decisive & ~win, ~decisive], 1)


def largest_error(potential, choice):
    return abs(potential.choice(tensor(GRID)).numpy() - choice(GRID)).max()


def test_recovers_a_heavy_tailed_choice_function_and_beats_the_best_logistic():
    (z, labels), (held_z, held_labels) = votes(heavy_tailed, 20_000, 0), votes(heavy_tailed, 100_000, 1)
    potential = theory.fit_potential(z, labels[:, 0])
    assert potential.symmetric and largest_error(potential, heavy_tailed) < 0.02

    leads, held_leads = np.where(labels[:, 0], z, -z), np.where(held_labels[:, 0], held_z, -held_z)
    slope = minimize_scalar(lambda k: -log_expit(k * leads).mean(), bounds=(0, 10)).x
    learned = potential.choice(tensor(held_leads)).log().mean().item()
    assert theory.log_likelihood(potential, held_z, held_labels) == pytest.approx(learned)
    assert learned > log_expit(slope * held_leads).mean() + 0.015
    assert learned > np.log(heavy_tailed(held_leads)).mean() - 0.001
    assert largest_error(theory.fit_potential(z, labels, pieces=1), lambda x: expit(slope * x)) < 1e-3


def test_ties_are_learned_as_abstention_and_the_saved_file_predicts_them(tmp_path):
    def choice(z):
        return heavy_tailed(z - 0.4)

    z, labels = votes(choice, 20_000, 0)
    theory.fit_potential(z, labels).save(path := tmp_path / "fit.json")
    objective = build_objective("phipo", potential="learned", potential_kwargs={"path": str(path)}, tie_threshold=0)
    truth = np.stack([choice(GRID), choice(-GRID), 1 - choice(GRID) - choice(-GRID)], 1)
    assert abs(objective.probabilities(tensor(GRID)).numpy() - truth).max() < 0.04
    observed = objective.probabilities(tensor(z))[torch.from_numpy(labels)]
    assert theory.log_likelihood(objective.shape, z, labels) == pytest.approx(observed.log().mean().item())
    assert theory.log_likelihood(theory.fit_potential(z, labels[:, 0]), z, labels) == -np.inf

    reference, rewards = [0.5, 0.3, 0.2], [0.0, 0.3, -0.2]
    trained = theory.train_tabular(objective, reference, theory.choice_table(objective, rewards))
    torch.testing.assert_close(trained, theory.optimal_policy(objective, reference, rewards).policy, atol=1e-6, rtol=0)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("ties", [False, True])
def test_any_data_gives_a_convex_eligible_potential(seed, ties):
    rng = np.random.default_rng(seed)
    z = rng.standard_cauchy([3, 30, 300][seed % 3]) * 10.0 ** (seed - 3)
    # Separable for the even seeds, and noisy for the odd ones.
    labels = np.stack([z > 0, z < 0, ties * (rng.random(len(z)) < 0.6)], 1) + seed % 2 * rng.random((len(z), 3)) * [
        0.5,
        0.5,
        ties,
    ]
    potential = theory.fit_potential(z, labels, smoothing=seed % 2)
    x = torch.logspace(-6, 6, 200, dtype=torch.float64)
    assert (potential.choice(x) + potential.choice(-x)).max() <= 1 + 1e-12
    assert build_objective("phipo", potential=potential).shape is potential


def test_units_sides_and_weights_mean_what_they_should():
    z, labels = votes(lambda z: heavy_tailed(z - 0.3), 500, 0)
    expected = theory.fit_potential(z, labels).choice(tensor(GRID))
    for fitted, scale in [
        (theory.fit_potential(1000 * z, labels), 1000),
        (theory.fit_potential(-z, 5 * labels[:, [1, 0, 2]]), 1),
        (theory.fit_potential([*z, 50], [*labels, [0, 1, 0]], [3] * 500 + [0]), 1),
    ]:
        torch.testing.assert_close(fitted.choice(tensor(scale * GRID)), expected, atol=1e-3, rtol=0)
    sharpened = theory.fit_potential(z, labels, np.where(labels[:, 2], 0.2, 1))
    assert sharpened.choice(tensor(0)) > expected[40] + 0.1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"margins": [1, np.nan]}, r"margins\[1\] is nan"),
        ({"margins": []}, "`margins` must list"),
        ({"margins": [-1, 1]}, "sign"),
        ({"margins": [0, 0]}, "larger margin"),
        ({"labels": [1, 2]}, r"labels\[1\] is 2"),
        ({"labels": ["chosen", "tie"]}, "`labels` must be numbers"),
        ({"labels": [1]}, "`labels` must have the shape"),
        ({"labels": [[1, 0, 0], [0, 0, 0]]}, r"labels\[1\]"),
        ({"weights": [1, -2]}, r"weights\[1\]"),
        ({"pieces": 10**9}, "`pieces`"),
        ({"smoothing": -1}, "`smoothing`"),
    ],
)
def test_bad_input_is_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        theory.fit_potential(**{"margins": [1, -1], "labels": [1, 0]} | arguments)
