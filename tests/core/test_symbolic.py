"""Index algebra agrees with plain integers, on seeded random expressions."""

import itertools
import json
import operator
import random

import pytest

from tensmith.core import symbolic
from tensmith.core.size_json import size_from_json, size_to_json
from tensmith.core.symbolic import Symbol, substitute
from tensmith.te import algebra


def random_expression(rng, symbols, depth):
    """A symbolic expression, and a function that computes the same with integers."""
    if depth == 0:
        leaf = rng.choice([*symbols, rng.randint(-6, 9)])
        return leaf, lambda values: values.get(leaf, leaf)
    left, left_value = random_expression(rng, symbols, depth - 1)
    right, right_value = random_expression(rng, symbols, rng.randrange(depth))
    op = rng.choice(
        [operator.add] * 3 + [operator.sub, operator.mul, operator.floordiv, operator.mod, min, max]
    )
    if op in (operator.floordiv, operator.mod) and rng.random() < 0.2:
        right, right_value = symbols[0] + 1, lambda values: values[symbols[0]] + 1
    elif op in (operator.floordiv, operator.mod) or (op is operator.mul and rng.random() < 0.8):
        right = rng.choice([2, 3, 4, 6, 8, -2])
        right_value = lambda values: right  # noqa: E731
    symbolic_op = {min: symbolic.minimum, max: symbolic.maximum}.get(op, op)
    return symbolic_op(left, right), lambda values: op(left_value(values), right_value(values))


@pytest.mark.parametrize("seed", range(30))
def test_simplification_bounds_and_proofs_are_sound(seed):
    rng = random.Random(seed)
    n = Symbol("n")
    i = Symbol("i", n)
    j = Symbol("j", symbolic.minimum(4, n - i))
    symbols = [n, i, j, Symbol("k", 3)]
    points = [
        p for p in itertools.product(range(7), range(6), range(4), range(3)) if p[1] + p[2] < p[0]
    ]
    for _ in range(12):
        dim, value_of = random_expression(rng, symbols, rng.randint(2, 4))
        fixed = set(symbols[1 : rng.randint(1, 3)])
        low, high = algebra.lower_bound(dim, fixed), algebra.upper_bound(dim, fixed)
        floors = [floor for floor in (-1, 0, 1, 3) if algebra.proves_at_least(dim, floor)]
        stored = size_from_json(json.loads(json.dumps(size_to_json(dim, symbols))), symbols)
        for point in rng.sample(points, 12):
            values = dict(zip(symbols, point, strict=True))
            value = value_of(values)
            assert {substitute(d, values) for d in (dim, stored, algebra.recombine(dim))} == {
                value
            }, dim
            assert max([symbolic.lowest(dim), *floors]) <= value <= algebra.constant_ceiling(dim), (
                dim
            )
            assert low is None or substitute(low, values) <= value, dim
            assert high is None or substitute(high, values) >= value, dim


def test_ranges_simplify_as_expressions_are_built():
    n = Symbol("n")
    i, j, k = Symbol("i", 10), Symbol("j", 16), Symbol("k", n)
    assert ((i * 16 + j) // 16, (i * 16 + j) % 16) == (i, j)
    assert (i * 16 + j) // 32 == i // 2
    assert ((i * n + k) // n, (i * n + k) % n) == (i, k)
    assert (n + 1) * (n - 1) - n * n == -1
    assert symbolic.minimum(j, 20) == j
    assert algebra.ravel(algebra.unravel(i * 16 + j, (4, 8, 5)), (4, 8, 5)) == i * 16 + j
    assert algebra.constant_ceiling((n + 9) // 4 - n // 4) == 3
