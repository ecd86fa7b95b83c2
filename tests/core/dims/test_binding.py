"""The generated `bind` beside the guards and Python's own numbers."""

import pickle
import random

from strida.core import dims
from strida.core.dims.binding import Binder, as_condition, point_of
from strida.core.dims.signature import Signature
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


def traced_problems():
    for seed in draws(500):
        rng = random.Random(seed)
        formula, home = random_formula(rng, UNGUARDED + GUARDED), random_values(rng)
        scope, symbols = symbols_for(home)
        if (result := outcome(formula, symbols)) is not None:
            yield seed, formula, scope, result, [home, *(random_values(rng) for _ in range(10))]


def test_bind_gives_the_values_just_where_the_guards_pass():
    for seed, formula, scope, result, stream in traced_problems():
        guards, pattern = scope.home.guards, [list(scope.symbols.values())]
        bind = Binder.of(scope, pattern, guards, (result, [-3])).bind
        for values in stream:
            with scope.visiting(point_for(scope, values)) as visit:
                expected = (formula(values), (-3,)) if visit.passes(guards) else None
            assert bind((tuple(values.values()),)) == expected, seed


def test_guards_as_a_condition():
    for seed, _, scope, _, stream in traced_problems():
        condition = as_condition(scope, scope.home.guards)
        for values in stream:
            with scope.visiting(point_for(scope, values)) as visit:
                assert dims.value_of(condition) == visit.passes(scope.home.guards), seed


def test_rows_must_fit_the_pattern():
    signature = Signature()
    n, t, _ = signature.add((3, 7, 4), ["n", "t", None])
    pattern = [*signature.pattern, (n, 2 * t, None)]
    binder = pickle.loads(pickle.dumps(Binder.of(signature.scope, pattern, {}, [n * t])))
    assert binder.bind(rows := ((5, 6, 4), (5, 12, 99))) == (30,)
    assert point_of(pattern, rows) == {n.number: 5, t.number: 6}
    for rows in [
        ((5, 6, 3), (5, 12, 0)),
        ((5, 6, 4), (4, 12, 0)),
        ((5, 6, 4), (5, 13, 0)),
        ((1, 6, 4), (1, 12, 0)),
        ((5, 6), (5, 12, 0)),
        ((5, 6, 4, 1), (5, 12, 0)),
        ((5, 6, 4),),
    ]:
        assert binder.bind(rows) is None


def test_a_name_never_reaches_the_source():
    signature = Signature()
    (n,) = signature.add((3,), ["a b\n)"])
    assert Binder.of(signature.scope, signature.pattern, {}, [n + 1]).bind(((8,),)) == (9,)
