"""Expressions inside nested values."""

import random

from strida.core import dims
from strida.core.dims.scope import Guard
from strida.core.dims.substitution import Form, distinct, specialised, substituted
from tests.support.effort import draws
from tests.support.random_expressions import (
    UNGUARDED,
    point_for,
    random_formula,
    random_values,
    symbols_for,
)


def test_numbers_or_other_expressions_in_place_of_symbols():
    for seed in draws(300):
        rng = random.Random(seed)
        formula, (scope, symbols) = random_formula(rng, UNGUARDED), symbols_for(random_values(rng))
        result, values = formula(symbols), random_values(rng)
        nested = substituted({"key": [slice(result)]}, point_for(scope, values))
        assert nested == {"key": [slice(formula(values))]}, seed
        others = {name: x + 1 for name, x in symbols_for(values)[1].items()}
        expected = formula({name: value + 1 for name, value in values.items()})
        assert dims.value_of(substituted(result, point_for(scope, others))) == expected, seed


def test_forms_are_compared_without_guards():
    scope, symbols = symbols_for({"a": 4, "b": 4})
    a, b = symbols.values()
    table = {Form((a + 1, 3)): "found"}
    assert [table.get(Form((x, 3))) for x in (1 + a, b + 1, 5)] == ["found", None, None]
    assert dims.is_surely_same(distinct([a, b, 4, a]), [a, b, 4])
    assert not scope.home.guards


def test_specialising_a_nested_value():
    scope, symbols = symbols_for({"a": 4, "b": 5})
    fixed = specialised((1, [symbols["a"]]))
    assert not dims.has_dims(fixed) and fixed == (1, [4])
    assert scope.home.guards == {symbols["a"].number: Guard(4, 4)}
