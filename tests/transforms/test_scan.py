import numpy as np
import pytest

import strida as sd
from tests.support.graphs import assert_same, run_compiled, run_eagerly

XS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
SUMS = np.cumsum(XS, axis=0)


def running_sum(total, x):
    return total + x, total + x


def with_trees(xs):
    def step(carry, x):
        total = carry["total"] + x[0] * x[2]
        return {"total": total, "nothing": None}, {"y": total, "also": None}

    return sd.scan(step, {"total": xs[0] * 0, "nothing": None}, (xs, None, xs))[1]["y"]


CASES = {
    "sum": (lambda xs: sd.scan(running_sum, np.zeros(3, "f4"), xs), [SUMS[-1], SUMS]),
    "reverse": (
        lambda xs: sd.scan(running_sum, np.zeros(3, "f4"), xs, reverse=True)[1],
        [np.cumsum(XS[::-1], axis=0)[::-1]],
    ),
    "trees": (with_trees, [np.cumsum(XS * XS, axis=0)]),
    "weak carry": (
        lambda xs: sd.scan(lambda c, x: (c + x[0], c), 0, xs),
        [SUMS[-1, 0], np.insert(SUMS[:-1, 0], 0, 0)],
    ),
    "no carry": (lambda xs: sd.scan(lambda c, x: (c, x * 2), None, xs)[1], [XS * 2]),
    "length": (lambda xs: sd.scan(lambda c, _: (c * 2, None), xs, length=3)[0], [XS * 8]),
    "closure alone": (
        lambda xs: sd.scan(lambda n, _: (n + 1, xs[n] * n), 0, length=5)[1],
        [XS * np.arange(5, dtype="f4")[:, None]],
    ),
    "empty": (lambda xs: sd.scan(running_sum, xs[1], xs[:0]), [XS[1], XS[:0]]),
    "swap": (
        lambda xs: sd.scan(lambda c, x: (c[::-1], x), (xs[0], xs[1]), xs),
        [XS[1], XS[0], XS],
    ),
    "nested": (
        lambda xs: sd.scan(lambda c, row: sd.scan(running_sum, c, row), 0.0, xs)[1],
        [np.cumsum(XS).reshape(XS.shape)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_scan_gives_what_numpy_does(case, device):
    f, expected = CASES[case]
    assert_same(run_eagerly(f, XS), expected)
    assert_same(run_compiled(f, XS, device=device), expected)


def test_an_eager_step_may_change_its_carry_in_place():
    def step(total, x):
        total += x
        return total, total

    assert_same(sd.scan(step, sd.zeros(3, dtype="f4"), XS), [SUMS[-1], SUMS])


def test_a_length_past_the_limit_is_refused():
    with pytest.raises(sd.ShapeError, match="limit"):
        sd.jit(lambda x: sd.scan(lambda c, _: (-c, None), x, length=2**60))(XS)


def test_a_scan_is_saved_and_loaded(tmp_path):
    f, expected = CASES["nested"]
    sd.jit(f).program(XS).save(tmp_path / "scan")
    program = sd.load(tmp_path / "scan")
    assert_same(program.run(dict.fromkeys(program.inputs, XS)).values(), expected)


@pytest.mark.parametrize("transform", [sd.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda xs: sd.scan(xs, 0, xs), sd.DTypeError, "must be a function"),
        (lambda xs: sd.scan(running_sum, 0), sd.ArgumentError, "length="),
        (lambda xs: sd.scan(running_sum, 0, length=-1), sd.ShapeError, "negative"),
        (lambda xs: sd.scan(running_sum, 0, xs, length=4), sd.ShapeError, r"give \[4, 5\]"),
        (lambda xs: sd.scan(running_sum, 0, xs[0, 0]), sd.ShapeError, "first axis"),
        (lambda xs: sd.scan(lambda c, x: c, xs, xs), sd.ArgumentError, "a pair"),
        (lambda xs: sd.scan(running_sum, 0.0, xs), sd.ShapeError, "keep the carry"),
        (lambda xs: sd.scan(running_sum, np.zeros(3, int), xs), sd.DTypeError, "keep the carry"),
        (lambda xs: sd.scan(lambda c, x: ((c, c), x), xs, xs), sd.ArgumentError, "one array"),
    ],
)
def test_refusals(mistake, error, message, transform):
    with pytest.raises(error, match=message):
        transform(mistake)(sd.asarray(XS))
