"""The axioms as Definitions 2 and 3 state them, by exhaustion and in exact arithmetic."""

from fractions import Fraction
from itertools import product
from math import lcm

import numpy as np


def bradley_terry(*strengths):
    return [[Fraction(a, a + b) for b in strengths] for a in strengths]


def lotteries(table, alpha):
    draws = [[(i, alpha), (j, 1 - alpha)] for i, j in product(range(len(table)), repeat=2)]
    return [[sum(a * b * table[i][j] for i, a in left for j, b in right) for right in draws] for left in draws]


def violations(table):
    """For each axiom, a boolean array over the tuples of items that it speaks of."""
    whole = lcm(*(entry.denominator for row in table for entry in row))
    p = np.array([[int(entry * whole) for entry in row] for row in table])
    edge, preferred = p + p.T == whole, 2 * p >= whole
    reach = edge & preferred
    for _ in p:
        reach = reach | reach @ reach
    left, centre, right = np.ix_(*[range(len(p))] * 3)
    polar = (preferred[centre, left] & preferred[centre, right]) | (preferred[left, centre] & preferred[right, centre])
    a, b, c, d, e, f = np.ix_(*[range(len(p))] * 6)
    shapes = edge[a, b] & edge[b, c] & edge[a, c] & edge[d, e] & edge[e, f]
    return {
        "bearability": ~edge.diagonal(),
        "closure": edge[left, centre] & edge[centre, right] & polar & ~edge[left, right],
        "chains": preferred & ~reach,
        "monotonicity": shapes & (p[a, b] >= p[d, e]) & (p[b, c] >= p[e, f]) & ~(edge[d, f] & (p[a, c] >= p[d, f])),
    }
