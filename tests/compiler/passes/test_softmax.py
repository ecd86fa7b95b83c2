"""Written-out softmaxes become the operator, and near misses do not."""

import numpy as np
import pytest
from scipy import special

import strida as sd
from strida.compiler.passes import ALL, run_passes
from tests.support.graphs import assert_compiles_right, assert_same, run_compiled, traced
from tests.support.onnx_models import model_of, normal

X = normal(5, 5, 5) * 4  # A cube, so that a wrong axis still broadcasts.


def operators(f, *arrays):
    return [node.op for node in run_passes(traced(f, *arrays), ALL).nodes]


def top(x, axis=-1):
    return x.max(axis, keepdims=True)


def total(x, axis=-1):
    return x.sum(axis, keepdims=True)


def powers(x, axis=-1):
    return sd.exp(x - top(x, axis))


def normalised(e, axis=-1):
    return e / total(e, axis)


def released(x):
    """What programs of version 1 hold."""
    largest = top(sd.stop_gradient(x))
    e = sd.exp(sd.where(largest == -np.inf, sd.stop_gradient(shifted := x - largest), shifted))
    return e * (1 / total(e))


def in_onnx(body):
    constants = {"last": [-1], "lowest": np.float32(-np.inf), "shape": list(X.shape)}
    model = sd.onnx.load(model_of(f"g (float[] x) => (float[] y) {{ {body} }}", 18, **constants))
    return lambda x: model.apply({}, {"x": x})[0]


FORMS = {
    "divided": (lambda x: normalised(powers(x)), -1),
    "middle axis": (lambda x: normalised(powers(x, 1), -2), 1),
    "two axes": (lambda x: normalised(powers(x, (0, 2)), (2, 0)), (0, 2)),
    "all axes": (lambda x: (e := sd.exp(x - x.max())) / e.sum(), None),
    "first axis dropped": (lambda x: (e := sd.exp(x - x.max(0))) / e.sum(0), 0),
    "axis put back": (
        lambda x: (e := sd.exp(x - x.max(-1)[..., None])) / sd.expand_dims(e.sum(-1), axis=-1),
        -1,
    ),
    "computed twice": (lambda x: powers(x) / total(powers(x)), -1),
    "reciprocal": (lambda x: sd.reciprocal(total(e := powers(x))) * e, -1),
    "reciprocal put back": (lambda x: (e := powers(x)) * (1 / e.sum(-1))[..., None], -1),
    "power of -1": (lambda x: (e := powers(x)) * total(e) ** -1, -1),
    "constant maximum": (lambda x: normalised(sd.exp(x - sd.stop_gradient(top(x)))), -1),
    "released": (released, -1),
    "logsumexp": (lambda x: sd.exp(x - (sd.log(total(powers(x))) + top(x))), -1),
    "logsumexp put back": (
        lambda x: sd.exp(x - (x.max(-1) + sd.log(powers(x).sum(-1)))[..., None]),
        -1,
    ),
    "log_softmax": (lambda x: sd.exp(sd.nn.log_softmax(x, 1)), 1),
    "written log_softmax": (lambda x: sd.exp(x - top(x) - sd.log(total(powers(x)))), -1),
}
EXPORTS = {
    "plain": "m = ReduceMax(x, last) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) y = Div(e, s)",
    "expanded": """r = ReduceMax<keepdims = 0>(x, last) l = Max(lowest, r) u = Unsqueeze(l, last)
        m = Expand(u, shape) d = Sub(x, m) e = Exp(d) s = ReduceSum(e, last) t = Expand(s, shape)
        y = Div(e, t)""",
    "logarithm": "l = LogSoftmax(x) y = Exp(l)",
}


@pytest.mark.parametrize("name", [*FORMS, *EXPORTS])
def test_a_written_form_becomes_the_operator(name):
    f, axis = FORMS.get(name) or (in_onnx(EXPORTS[name]), -1)
    assert operators(f, X) == ["softmax"]
    assert_same(run_compiled(f, X), [special.softmax(X.astype(float), axis).astype("f4")], slack=2)


def test_one_softmax_may_read_another():
    def f(x):
        return normalised(powers(normalised(powers(x))))

    assert operators(f, X) == ["softmax", "softmax"]
    assert_compiles_right(f, X)


NEAR_MISSES = {
    "another axis": lambda x: normalised(powers(x, 1), 2),
    "overall maximum": lambda x: normalised(sd.exp(x - x.max())),
    "axis not put back": lambda x: (e := powers(x)) / e.sum(-1),
    "axis put back elsewhere": lambda x: (e := powers(x)) / e.sum(-1)[:, None],
    "powers used again": lambda x: normalised(e := powers(x)) + e,
    "powers returned": lambda x: (normalised(e := powers(x)), e),
    "sum returned": lambda x: (normalised(e := powers(x)), total(e)),
    "maximum of another": lambda x: normalised(sd.exp(x - top(x * 2))),
    "minimum": lambda x: normalised(sd.exp(x - x.min(-1, keepdims=True))),
    "bounded maximum": lambda x: normalised(sd.exp(x - sd.maximum(top(x), 0))),
    "sum of others": lambda x: powers(x) / total(powers(x * 2)),
    "shares of two": lambda x: (e := powers(x)) * (2 / total(e)),
    "upside down": lambda x: total(e := powers(x)) / e,
    "broadcast result": lambda x: sd.broadcast_to(e := powers(x), (2, *x.shape)) / total(e),
    "sum of repeats": lambda x: (
        (e := powers(x[:1], (0, 2))) / total(sd.broadcast_to(e, x.shape), (0, 2))
    ),
    "float16": lambda x: normalised(powers(x.astype("float16"))),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    assert "softmax" not in operators(NEAR_MISSES[name], X)
    assert_compiles_right(NEAR_MISSES[name], X, slack=2)


UNSHIFTED = {
    "no maximum": lambda: lambda x: normalised(sd.exp(x)),
    "logsumexp": lambda: lambda x: sd.exp(x - sd.log(total(sd.exp(x)))),
    "ONNX's": lambda: in_onnx("l = ReduceLogSumExp(x, last) d = Sub(x, l) y = Exp(d)"),
}


@pytest.mark.parametrize("name", UNSHIFTED)
def test_forms_that_keep_zeros_beside_infinity_are_rewritten_only_before_a_matmul(name):
    f, x = UNSHIFTED[name](), X.copy()
    x[0, 0, 0] = np.inf
    np.testing.assert_array_equal(run_compiled(f, x)[0][0, 0], [np.nan, 0, 0, 0, 0])
    assert "softmax" not in operators(lambda x, v: v @ f(x), x, X)
    assert operators(lambda x, v: f(x) @ v, x, X) == ["softmax", "matmul"]
    assert_compiles_right(lambda x, v: f(x) @ v, x, X, scale=4)


def test_a_form_inside_another_is_rewritten_once():
    def f(x):
        return normalised(sd.exp(sd.nn.log_softmax(x))) @ x

    assert_compiles_right(f, X, scale=4)
