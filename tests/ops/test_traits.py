"""Passes trust the traits, so each is held to what the operator's reference does."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import strida as sd
from strida.ops import traits
from strida.ops.attributes import NO_ATTRIBUTES
from tests.support.operators import CASES, values


def result(name, *inputs, attributes=NO_ATTRIBUTES):
    return sd.ops.get(name).reference(list(map(np.asarray, inputs)), attributes)[0]


def examples(names):
    return [case for case in CASES if case.name in names and all(x.size for x in case.inputs)]


def test_an_operator_that_shares_memory_is_a_view():
    sharing = set()
    for case in examples(sd.ops.names()):
        y = result(case.name, *case.inputs, attributes=case.attributes)
        if any(np.shares_memory(y, x) for x in case.inputs):
            sharing.add(case.name)
    assert sharing == traits.VIEW - {"imag"}  # It shares only a complex array's.


@pytest.mark.parametrize("name", sorted(traits.COMMUTATIVE))
def test_commutative(name):
    a, b = values((8,)), values((8,), seed=1)
    assert_array_equal(result(name, a, b), result(name, b, a))


@pytest.mark.parametrize("name", sorted(traits.GATE))
def test_a_gate_is_bounded_and_flat_at_zero(name):
    lowest, tiny, zero, highest = result(name, np.float32([-1e30, 1e-38, 0, 1e30]))
    assert (lowest, tiny, highest) == (0, zero, 1)


def test_nonexpansive():
    for case in examples(traits.NONEXPANSIVE):
        x, *others = case.inputs
        y, moved = (result(case.name, x + d, *others, attributes=case.attributes) for d in (0, 1))
        assert np.abs(moved - y).max() <= 1 + 1e-12, case
