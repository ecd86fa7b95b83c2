"""A jitted function follows a change in an argument, or refuses that argument."""

import functools
import logging
import random
from collections import deque
from dataclasses import dataclass
from enum import Enum
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

import strida as sd
from tests.support.graphs import assert_same

X = np.int8([100, -3])
TABLE = np.int8([1])


class Box:
    def __init__(self, item):
        self.item = item

    def get(self):
        return self.item


class Slotted:
    __slots__ = ("item",)

    def __init__(self, item):
        self.item = item


@dataclass(frozen=True)
class Frozen:
    item: object


class Named(Box):
    """Its equality overlooks what it holds."""

    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


# How to put a value into an argument, and how to get it out.
HOLDERS = {
    "attribute": (lambda v: Box(Box(v)), lambda a: a.item.item),
    "slot": (Slotted, lambda a: a.item),
    "list": (lambda v: Box([{"k": (v,)}]), lambda a: a.item[0]["k"][0]),
    "deque": (lambda v: Box(deque([v])), lambda a: a.item[0]),
    "namespace": (lambda v: Box(SimpleNamespace(v=v)), lambda a: a.item.v),
    "dataclass": (lambda v: Frozen(Slotted(v)), lambda a: a.item.item),
    "equality": (Named, lambda a: a.item),
    "method": (lambda v: Box(v).get, lambda a: a()),
    "partial": (lambda v: functools.partial(Box, v), lambda a: a().item),
    "class": (lambda v: type("Settings", (), {"v": v})(), lambda a: a.v),
}
HASHED = {
    "record": (lambda v: Frozen((Frozen(v),)), lambda a: a.item[0].item),
    "set": (lambda v: frozenset([v]), lambda a: next(iter(a))),
    "key": (lambda v: {v: None}, lambda a: next(iter(a))),
    "closure": (lambda v: lambda: v, lambda a: a()),
}


@pytest.mark.parametrize(("put", "get"), HOLDERS.values(), ids=HOLDERS)
def test_an_array_at_any_depth_is_refused_unless_frozen(put, get):
    def f(holder, x):
        return x + get(holder)

    with pytest.raises(sd.TracingError, match=r"with arrays in it.*static_argnames"):
        sd.jit(f)(put(X), X)
    frozen = sd.jit(f, static_argnames="holder")
    assert [frozen(put(X * 0 + n), X).tolist() for n in (1, 2)] == [[101, -2], [102, -1]]


@pytest.mark.parametrize(("put", "get"), (HOLDERS | HASHED).values(), ids=HOLDERS | HASHED)
def test_equal_values_that_compute_differently_get_their_own_plans(put, get):
    f = sd.jit(lambda holder, x: x * get(holder))
    for value in (1, 1.0, True, 0.0, -0.0):
        for x in (X, X > 0):
            got, wanted = np.asarray(f(put(value), x)), x * value
            assert (got.dtype, got.tobytes()) == (wanted.dtype, wanted.tobytes())


@pytest.mark.parametrize("static", [(), "box"])
def test_changes_are_followed_and_each_state_is_traced_once(static):
    traces = []

    def f(box, x):
        traces.append(None)
        return x * float(sum(box.item.item))

    jitted, box = sd.jit(f, static_argnames=static), Box(Slotted([]))
    box.itself, box.log = box, logging.getLogger("model")
    for items in 2 * [[2], [2, 5], [np.float32(3)], [Fraction(1, 2)], [float("nan")]]:
        box.item.item[:] = items
        logging.getLogger(f"other {len(traces)}")
        assert_same([jitted(box, X)], [X * float(sum(items))])
    assert len(traces) == 5


def test_a_change_in_the_value_of_an_enumeration_is_followed():
    f, member = sd.jit(lambda member, x: x + member.value[0]), Enum("Sizes", {"A": [0]}).A
    for member.value[0] in (1, 2):
        assert_same([f(member, X)], [X + member.value[0]])


def test_an_array_that_appears_in_an_argument_later_is_refused():
    f, box = sd.jit(lambda box, x: x + box.item), Box(1)
    f(box, X)
    box.item = X
    with pytest.raises(sd.TracingError, match="a Box with arrays"):
        f(box, X)


def test_a_dataclass_keeps_the_attributes_that_are_not_fields():
    @dataclass
    class Layer:
        weights: np.ndarray
        gain = 1

    f, layer = sd.jit(lambda layer: layer.weights // layer.gain), Layer(X)
    assert f(layer).tolist() == [100, -3]
    for layer.gain in (2, 50):
        assert_same([f(layer)], [X // layer.gain])
    layer.gain = X
    with pytest.raises(sd.TracingError, match="a Layer with arrays"):
        f(layer)


def test_arguments_that_cannot_be_followed_are_refused():
    f, chain = sd.jit(lambda a, x: x, static_argnames="a"), None
    for _ in range(2000):
        chain = Box(chain)
    with pytest.raises(sd.TracingError, match="nested too deeply"):
        f(chain, X)
    for unhashable in ({1}, X, sd.asarray(X)):
        with pytest.raises(sd.DTypeError, match="must be hashable"):
            f(unhashable, X)


@pytest.mark.parametrize("put", [lambda f: f, functools.partial, sd.jit])
def test_the_arrays_that_a_function_argument_reads_are_followed(put, monkeypatch):
    monkeypatch.setitem(globals(), "TABLE", np.int8([1]))
    traces, w = [], np.int8([1])
    f = sd.jit(lambda layer, x: (traces.append(None), layer(x))[1])
    layer = put(lambda x: x + w + TABLE)
    for w[0], TABLE[0] in 2 * [(1, 1), (5, 1), (5, 3)]:
        assert_same([f(layer, X)], [X + w + TABLE])
    assert len(traces) == 3
    assert_same([f(layer, X[:1])], [X[:1] + 8])


@pytest.mark.parametrize("static", [(), "box"])
@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_a_generator_may_be_held_but_not_drawn_from(make, static):
    box = Box(make(0))
    assert_same([sd.jit(lambda box, x: -x, static_argnames=static)(box, X)], [-X])
    with pytest.raises(sd.TracingError, match="draws from a random generator"):
        sd.jit(lambda box, x: x + box.item.random(), static_argnames=static)(box, X)


@pytest.mark.parametrize("source", [iter([1, 2]), (n for n in (1, 2))])
def test_an_iterator_is_refused(source):
    with pytest.raises(sd.TracingError, match="whose state jit cannot follow"):
        sd.jit(lambda source, x: x + next(source))(source, X)
