import re
from collections import Counter
from fractions import Fraction

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch.testing import assert_close

from tests.theory.definitions import bradley_terry, lotteries, violations
from tests.theory.potentials import SEEDS, random_piecewise, tensor
from trl_klsts import theory


def random_table(rng, size):
    """In tenths, so that equal entries and exact halves are common."""
    utilities = rng.integers(0, 4, size)
    tenths = np.triu(5 + utilities[:, None] - utilities + rng.choice([0, 1], (size, size), p=[0.8, 0.2]), 1)
    tenths = tenths + np.tril(10 - tenths.T, -1) + 5 * np.eye(size, dtype=int)
    tenths -= rng.random((size, size)) < rng.choice([0, 0.15])
    return [[Fraction(int(entry), 10) for entry in row] for row in tenths]


@pytest.mark.parametrize(("size", "alpha"), [(4, None), (3, Fraction(1, 2)), (3, Fraction(3, 10))])
def test_verdicts_and_counterexamples_agree_with_exhaustive_search(size, alpha):
    rng, seen = np.random.default_rng(0), Counter()
    for _ in range(40):
        table = random_table(rng, size)
        found = theory.check_axioms(table, lotteries=alpha is not None, alphas=[alpha or 0.5])
        alone = violations(table)
        for name, broken in (violations(lotteries(table, alpha)) if alpha else alone).items():
            verdict = getattr(found, name)
            assert verdict.holds == (not broken.any()), (name, table)
            assert verdict or (broken if verdict.alpha else alone[name])[verdict.counterexample]
            seen[name, verdict.holds] += 1
    assert len(seen) == 8


def test_lottery_table_is_equation_4():
    table = random_table(np.random.default_rng(3), 3)
    assert_close(theory.lottery_table(table, 0.3), tensor(np.array(lotteries(table, Fraction(3, 10)), dtype=float)))


def test_a_linear_choice_function_meets_every_axiom():
    found = theory.check_axioms(theory.choice_table(lambda z: (1 + z) / 2, np.random.default_rng(0).random(7)))
    assert found and all(verdict.exact for verdict in vars(found).values())


def test_only_a_failure_among_the_alternatives_covers_every_alpha():
    cycle = theory.check_axioms([[0.5, 0.7, 0.3], [0.3, 0.5, 0.7], [0.7, 0.3, 0.5]]).monotonicity
    assert (cycle.holds, cycle.exact, cycle.alpha) == (False, True, None)
    sampled = theory.check_axioms(bradley_terry(1, 2, 4, 8)).monotonicity
    assert (sampled.holds, sampled.exact, sampled.alpha) == (False, False, 0.5)


def test_bradley_terry_gives_back_its_strengths():
    fit = theory.fit_representation(bradley_terry(1, 2, 8))
    assert_close((fit.utilities - fit.utilities[0]).exp(), tensor([1, 2, 8]))
    assert_close(fit.probabilities, fit.margins.sigmoid())


@pytest.mark.parametrize("seed", SEEDS)
def test_theorem_6_represents_any_table_of_its_form(seed):
    utilities = np.random.default_rng(seed).normal(0, 2, 5 + 5 * seed)
    table = theory.choice_table(random_piecewise(seed).choice, utilities)
    fit = theory.fit_representation(table)
    assert fit.exact and fit.error < 1e-9 and (fit.probabilities.diff() > 0).all()
    assert_close(theory.choice_table(fit.choice, fit.utilities), table)
    assert fit.utilities.argsort().tolist() == utilities.argsort().tolist()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_noisy_table_gets_a_near_fit_and_a_real_contradiction(seed):
    rng = np.random.default_rng(seed)
    clean = theory.choice_table(lambda z: torch.sigmoid(z - 0.3), rng.normal(0, 1, 7))
    table = clean * tensor(rng.uniform(0.9, 1, (7, 7)))
    fit, z = theory.fit_representation(table), torch.linspace(-6, 6, 101)
    assert not fit.exact and 0 < fit.error < 0.1
    assert (theory.choice_table(fit.choice, fit.utilities) - table).abs().max().item() == pytest.approx(fit.error)
    assert (fit.choice(z).diff() >= -1e-15).all() and (fit.choice(z) + fit.choice(-z)).max() <= 1 + 1e-12

    claims = np.array(re.findall(r"p\(y(\d)≻y(\d)\) < p\(y(\d)≻y(\d)\)", fit.exact.evidence), dtype=int)
    assert all(table[i, j] < table[k, m] for i, j, k, m in claims)
    rows = np.einsum("ckn,k->cn", np.eye(7)[claims], [1, -1, -1, 1])
    infeasible = 2
    assert linprog(np.zeros(7), rows, -np.ones(len(rows)), bounds=(None, None)).status == infeasible


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.check_axioms([[0.5, 0.7], [0.4, 0.5]]), r"table\[0, 1\] \+ table\[1, 0\] = 1.1"),
        (lambda: theory.check_axioms([[0.5, 0.5]]), "square"),
        (lambda: theory.check_axioms(torch.full((2, 2), 0.5)), "in float64"),
        (lambda: theory.check_axioms([[0.5, np.nan], [0.5, 0.5]]), r"table\[0, 1\] is nan"),
        (lambda: theory.check_axioms([[0.5]], alphas=[0]), "`alphas`"),
        (lambda: theory.check_axioms(np.full((11, 11), 0.5)), "limit here is 10"),
        (lambda: theory.fit_representation(np.full((31, 31), 0.5)), "limit here is 30"),
        (lambda: theory.lottery_table([[0.5]], 2), "`alpha`"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
