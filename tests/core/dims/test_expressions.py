"""Expressions beside Python's own numbers."""

import math
import operator
import random

import numpy as np
import pytest

import strida as sd
from strida.core import dims
from strida.core.dims import Dim, Scope
from strida.core.dims.expressions import apply, symbol
from strida.core.dims.scope import Guard
from tests.support.effort import draws
from tests.support.random_expressions import (
    GUARDED,
    UNGUARDED,
    outcome,
    point_for,
    random_formula,
    random_values,
    symbols_for,
)

COMPARISONS = (operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt)


@pytest.fixture
def scope():
    return Scope()


@pytest.fixture
def n(scope):
    return symbol(scope, "n", 12, low=2)


@pytest.fixture
def m(scope):
    return symbol(scope, "m", 5, low=2)


def test_arithmetic_without_guards_holds_everywhere():
    for seed in draws(400):
        rng = random.Random(seed)
        formula, (scope, symbols) = random_formula(rng, UNGUARDED), symbols_for(random_values(rng))
        result = formula(symbols)
        assert not scope.home.guards, seed
        for values in (random_values(rng) for _ in range(10)):
            with scope.visiting(point_for(scope, values)):
                assert dims.value_of(result) == formula(values), seed


def test_a_result_holds_wherever_its_guards_pass():
    passed = 0
    for seed in draws(600):
        rng = random.Random(seed)
        formula, home = random_formula(rng, UNGUARDED + GUARDED), random_values(rng)
        scope, symbols = symbols_for(home)
        result = outcome(formula, symbols)
        assert dims.value_of(result) == outcome(formula, home), seed
        for values in (random_values(rng) for _ in range(10)):
            with scope.visiting(point_for(scope, values)) as visit:
                if visit.passes(scope.home.guards):
                    passed += 1
                    assert dims.value_of(result) == outcome(formula, values), seed
    assert passed > len(draws(600))


def test_every_part_lies_within_its_bounds():
    """Also where the guards fail, since a program evaluates the plans that it does not run."""
    for seed in draws(400):
        rng = random.Random(seed)
        scope, symbols = symbols_for(random_values(rng))
        outcome(random_formula(rng, (*UNGUARDED, *[operator.floordiv, operator.mod] * 3)), symbols)
        for values in (random_values(rng) for _ in range(10)):
            with scope.visiting(point_for(scope, values)):
                assert all(x.low <= x.value <= x.high for x in scope.expressions.values()), seed


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize("factor", [-3, -1, 1, 2])
def test_a_guard_admits_just_the_values_with_the_same_answer(n, scope, compare, factor):
    for bound in range(-40, 40):
        with scope.visiting() as trial:
            answer = compare(factor * n + 1, bound)
        guard = trial.guards.get(n.number, Guard())
        for value in range(2, 60):
            assert guard.admits(value) == (compare(factor * value + 1, bound) == answer)


@pytest.mark.parametrize("compare", COMPARISONS)
@pytest.mark.parametrize("other", [math.nan, math.inf, -math.inf, 12.0, 11.5, np.float32(6)])
def test_comparisons_with_floats(n, compare, other):
    for x, value in [(n, 12), (n / 2, 6.0)]:
        assert compare(x, other) == compare(value, other)
        assert compare(other, x) == compare(other, value)


def test_equal_expressions_are_one_object(n, m, scope):
    assert (n + m) * (n - m) is n**2 - m * m
    assert (n * m + 2 * m) // (n + 2) is m
    assert (4 * n + 3) // 2 is 2 * n + 1
    assert (6 * n + 2) // 4 is (3 * n + 1) // 2
    assert (8 * n + m) % 4 is m % 4
    assert dims.smaller(n, n + m) is n
    assert dims.larger(n - 2, 0) is n - 2
    assert [(type(x), x) for x in (n - n, 6 * n % 3, n % 4 // 4)] == [(int, 0)] * 3
    assert not scope.home.guards


def test_bounds_answer_without_a_guard(n, m, scope):
    assert n > 1 and n * m >= 4 and n % 8 < 8 and 2 * n != 7 and n
    assert not scope.home.guards


@pytest.mark.parametrize(
    "use", [int, float, hash, range, np.asarray, operator.index, lambda n: n << 1, "{:d}".format]
)
def test_what_needs_a_number_specialises(n, scope, use):
    assert use(n) == use(12)
    assert scope.home.guards == {n.number: Guard(12, 12)}


def test_a_bit_length_guards_its_octave(n, scope):
    assert n.bit_length() == 4
    assert scope.home.guards == {n.number: Guard(8, 15)}


def test_a_float32_ratio_gives_its_fraction_back(n, m):
    ratio = apply("float32", m / n)
    assert (apply("numerator", ratio).value, apply("denominator", ratio).value) == (5, 12)


def test_it_is_no_int(n):
    assert type(n + np.int64(1)) is type(np.int64(2) * n) is Dim
    assert not isinstance(n, int)


def test_scopes_do_not_mix(n):
    with pytest.raises(sd.TracingError, match="different graphs"):
        n + symbol(Scope(), "n", 12)
