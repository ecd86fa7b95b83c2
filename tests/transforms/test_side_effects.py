"""A traced branch or loop body may write only into arrays of its own."""

import functools

import numpy as np
import pytest

import strida as sd

CONTROL = {
    "cond": lambda f, x: sd.cond(x.sum() > 0, f, lambda v: v, x),
    "while_loop": lambda f, x: sd.while_loop(lambda v: v.sum() < 9, f, x),
    "scan": lambda f, x: sd.scan(lambda v, _: (f(v), None), x, length=3)[0],
}


def assign(table):
    table[0] = 5


def add(table):
    table += 1


def pool_into(table):
    sd.max_pool(np.ones((1, 1, 4)), 2, out=table.reshape(1, 1, 2))


@pytest.mark.parametrize("write", [assign, add, pool_into])
@pytest.mark.parametrize("zeros", [sd.zeros, np.zeros])
@pytest.mark.parametrize("op", CONTROL)
def test_a_write_into_an_outer_array_is_refused(op, zeros, write):
    def step(table, v):
        write(table)
        return v + table

    def f(x):
        return CONTROL[op](functools.partial(step, zeros(2, dtype="float64")), x)

    with pytest.raises(sd.TracingError, match=f"{op}: a traced function wrote into an array"):
        sd.jit(f)(np.ones(2))


def test_a_write_into_a_concrete_operand_is_refused():
    def f(p):
        return sd.cond(p, assign, lambda table: None, sd.zeros(2))

    with pytest.raises(sd.TracingError, match="wrote into an array"):
        sd.jit(f)(np.array(False))


@pytest.mark.parametrize(("op", "expected"), [("cond", 6), ("while_loop", 11), ("scan", 16)])
def test_a_function_may_write_into_its_own_arrays(op, expected):
    def step(v):
        table = np.zeros(2)
        assign(table)
        return v + table

    assert sd.jit(lambda x: CONTROL[op](step, x))(np.ones(2)).tolist() == [expected, 1]
