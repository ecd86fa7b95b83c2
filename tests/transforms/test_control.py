import numpy as np
import pytest

import strida as sd
from tests.support.graphs import assert_compiles_right

X = np.array([1.0, -2.0, 3.0])


def branching(x):
    outer = x * 2
    return sd.cond(sd.sum(x) > 0, lambda v: {"y": sd.exp(v) * outer}, lambda v: {"y": v}, x)["y"]


def collatz_steps(n):
    def step(state):
        n, count = state
        return sd.cond(n % 2 == 0, lambda: n // 2, lambda: 3 * n + 1), count + 1

    return sd.while_loop(lambda state: state[0] != 1, step, (n, 0))[1]


@pytest.mark.parametrize("x", [X, -X])
def test_a_branch_and_its_gradient(x, device):
    assert_compiles_right(branching, x, device=device)
    assert_compiles_right(sd.grad(lambda x: sd.sum(branching(x) ** 2)), x, device=device)


def test_only_the_chosen_branch_runs():
    f = sd.jit(lambda x, i: sd.cond(i < 3, lambda: x[i], lambda: x[0] * 0))
    assert [float(f(X, np.int64(i))) for i in (2, 99)] == [3, 0]


@pytest.mark.parametrize(("n", "steps"), [(1, 0), (6, 8), (27, 111)])
def test_a_loop_with_a_branch_inside(n, steps, device):
    start = sd.asarray(n, device=device)
    assert int(sd.jit(collatz_steps)(start)) == int(collatz_steps(start)) == steps


def test_a_loop_has_a_gradient_only_when_it_runs_eagerly():
    f = sd.grad(lambda x: sd.while_loop(lambda v: v < 10, lambda v: v * x, x))
    assert float(f(2.0)) == 4 * 2**3
    with pytest.raises(sd.TracingError, match="while_loop has no gradient"):
        sd.jit(f)(2.0)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: sd.cond(x > 0, abs, abs, x), sd.ShapeError, "a single bool"),
        (lambda x: sd.cond(x[0], abs, abs, x), sd.DTypeError, "must be a bool"),
        (lambda x: sd.cond(x[0] > 0, abs, sd.sum, x), sd.ShapeError, "branches must agree"),
        (lambda x: sd.cond(x[0] > 0, abs, lambda v: (v, v), x), sd.ArgumentError, "one array"),
        (lambda x: sd.cond(x[0] > 0, x, -x), sd.DTypeError, "must be functions"),
        (lambda x: sd.cond(x[0] > 0, list, list), sd.ShapeError, "at least one array"),
        (
            lambda x: sd.while_loop(lambda v: v[0] > 0, lambda v: v[1:], x),
            sd.ShapeError,
            "keep the",
        ),
    ],
)
def test_refusals(mistake, error, message):
    with pytest.raises(error, match=message):
        sd.jit(mistake)(X)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: sd.while_loop(
            lambda s: s[1] > 0.1, lambda s: (s[0] / 2, abs(s[0]).max()), (x, 1.0)
        ),
        lambda x: sd.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, s[1] + s[0]), (0, x))[1],
        lambda x: sd.while_loop(lambda s: s[0][0] < 3, lambda s: (s[0] * 2, None), (x, None))[0],
        lambda x: sd.cond(x.sum() > 0, x.sum, lambda: 0.0),
        lambda x: sd.cond(x.sum() > 0, lambda: 1, lambda: 2.5) * x,
        lambda x: sd.cond(x[0] < 0, lambda d: d.update(a=-x) or d["a"], lambda d: d["a"], {"a": x}),
    ],
)
def test_numbers_and_containers_behave_as_they_do_eagerly(f):
    assert_compiles_right(f, X.astype(np.float32))
