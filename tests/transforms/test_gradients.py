import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd
from strida.ops.pooling.attributes import Pooling
from strida.ops.pooling.unpool import Unpooling
from strida.tensor.dispatch import emit
from strida.transforms import trees
from tests.ops import test_gradient_rules as pooling
from tests.ops.test_derivatives import SMOOTH, SYMMETRIC, VECTORS
from tests.support.graphs import assert_compiles_right, assert_same
from tests.support.operators import values

X = np.array([1.0, -2.0, 3.0])
eagerly_and_compiled = pytest.mark.parametrize(
    "transform", [lambda f: f, sd.jit], ids=["eager", "jit"]
)


@eagerly_and_compiled
@pytest.mark.parametrize("dtype", [sd.float32, sd.float64])
def test_pooling_forward_and_backward(dtype, transform, device):
    def both_ways(x, dy):
        y, pullback = sd.vjp(lambda x: sd.max_pool(x, sd.PoolConfig(2, stride=(2, 1))), x)
        return y, *pullback(dy)

    x, dy = np.ones((4, 4, 4, 4), dtype), np.ones((4, 4, 2, 3), dtype)
    expected = np.tile(np.array([[1, 1, 1, 0], [0, 0, 0, 0]], dtype), (4, 4, 2, 1))
    x.flat[0] = dy.flat[0] = expected.flat[0] = 2
    assert_same(
        transform(both_ways)(*(sd.asarray(a, device=device) for a in (x, dy))),
        [dy, expected],
        slack=0,
    )


def assert_two_derivatives_match_differences(f, inputs, direction):
    """Along one direction: the loss against its gradient, and that against the second."""

    def loss(*xs):
        results = [y for y in trees.flatten(f(*xs))[0] if y.dtype.kind == "f"]
        return sum(sd.sum(sd.sin(y * values(y.shape) / 4)) for y in results)

    def slope_of(function):
        def slope(*xs):
            gradients = sd.grad(function, tuple(range(len(xs))))(*xs)
            return sum(sd.sum(dx * step) for dx, step in zip(gradients, direction, strict=True))

        return slope

    for function in (loss, slope_of(loss)):
        ahead, behind = (
            function(*(sd.asarray(x + h * step) for x, step in zip(inputs, direction, strict=True)))
            for h in (1e-6, -1e-6)
        )
        assert_allclose(slope_of(function)(*inputs), (ahead - behind) / 2e-6, rtol=1e-5, atol=1e-6)
    return slope_of(slope_of(loss))


@pytest.mark.parametrize("name", sorted({case.name for case in SMOOTH}))
@pytest.mark.slow
def test_second_derivatives_of_array_operators(name):
    for case in (case for case in SMOOTH if case.name == name):
        floats = [n for n, x in enumerate(case.inputs) if x.dtype == sd.float64]
        floats = floats[:1] if name == "pinv" else floats
        is_singular = name == "det" and not np.linalg.det(case.inputs[0]).all()
        # A singular determinant has only a first derivative here, and an empty mean no value.
        if not floats or is_singular or (name == "mean" and not case.inputs[0].size):
            continue

        def f(*xs, case=case, floats=floats):
            inputs = dict(enumerate(case.inputs)) | dict(zip(floats, xs, strict=True))
            results = emit(name, list(inputs.values()), case.attributes)
            return [y * y for y in results] if name in VECTORS else results

        inputs = [case.inputs[n] for n in floats]
        direction = [values(x.shape, seed=9) for x in inputs]
        direction = [step + step.mT for step in direction] if name in SYMMETRIC else direction
        second_derivative = assert_two_derivatives_match_differences(f, inputs, direction)
        last = second_derivative, inputs
    assert_compiles_right(last[0], *last[1], slack=1000)


@pytest.mark.parametrize(
    ("name", "attributes"),
    [
        *pooling.CASES,
        *[
            (f"{r}_pool", Pooling(r, pooling.OVERLAPPING, nodata=0))
            for r in ("max", "avg", "sum", "lp")
        ],
        ("max_unpool", Unpooling(5)),
    ],
)
@pytest.mark.slow
def test_second_derivatives_of_pooling(name, attributes):
    x = pooling.distinct_values((1, 3, 4, 5))
    x[..., :2, :2] *= getattr(attributes, "nodata", None) is None
    more = [np.arange(x.size).reshape(x.shape) % 14 - 1] if name == "max_unpool" else []
    second_derivative = assert_two_derivatives_match_differences(
        lambda x: emit(name, [x, *more], attributes), [x], [values(x.shape) * (x != 0)]
    )
    assert_compiles_right(second_derivative, x, slack=1000)


@eagerly_and_compiled
def test_nested_arguments_and_aux(transform):
    def loss(params, x):
        hidden = params["w"][0] * x
        return sd.sum(hidden) + params["b"], {"hidden": hidden}

    params = {"w": [X, X], "b": 0.5, "absent": None}
    (value, aux), (by_params, by_x) = transform(sd.value_and_grad(loss, (0, 1), has_aux=True))(
        params, X * 2
    )
    assert_same([value, aux["hidden"], by_x], [np.float64(28.5), 2 * X * X, X])
    assert_same([*by_params["w"], by_params["b"]], [2 * X, 0 * X, np.float64(1)])
    assert by_params["absent"] is None


def test_an_inner_gradient_does_not_confuse_an_outer_one():
    assert float(sd.grad(lambda x: x * sd.grad(lambda y: x * y * y)(x))(3.0)) == 6 * 3**2


def test_eager_gradients_allow_python_control_flow():
    assert float(sd.grad(lambda x: x * x if x > 0 else -x)(3.0)) == 6


def test_stop_gradient():
    assert_array_equal(sd.grad(lambda x: sd.sum(x * sd.stop_gradient(x)))(X), X)


def test_a_pullback_can_be_used_again_after_its_arrays_change():
    x, scale = X.copy(), X.copy()
    y, pullback = sd.vjp(lambda x: sd.exp(x * x * scale), x)
    (first,) = pullback(X)
    x[...] = scale[...] = y[...] = 0
    assert_array_equal(pullback(X)[0], first)


def test_gradients_share_no_memory():
    a, b = map(np.asarray, sd.grad(lambda a, b: sd.sum(a + b), (0, 1))(X, X))
    a += 1
    assert b.tolist() == [1, 1, 1]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: sd.grad(sd.exp)(X), sd.ShapeError, r"a scalar, not shape \(3,\)"),
        (lambda: sd.grad(sd.sum)(np.arange(3)), sd.DTypeError, "only floats have gradients"),
        (lambda: sd.grad(sd.sum, 1)(X), sd.ArgumentError, "argnums=1"),
        (lambda: sd.grad(sd.sum, has_aux=True)(X), sd.ArgumentError, r"\(value, aux\)"),
        (lambda: sd.grad(lambda x: float(x))(1.0), sd.TracingError, "gradient would be lost"),
        (lambda: sd.vjp(sd.exp, X)[1](X[:2]), sd.ShapeError, r"shape \(3,\), but its gradient"),
        (lambda: sd.grad(lambda x: sd.sum(abs(sd.fft.rfft(x))))(X), sd.TracingError, "complex"),
    ],
)
def test_refusals(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_the_gradients_of_many_slices_share_one_array():
    def recurrence(x):
        state = x[0]
        for step in range(1, len(x)):
            state = sd.tanh(state * 0.5 + x[step])
        return sd.sum(state) + sd.sum(x[::2] * x[1::2]) / 100

    x = values((60, 64))
    second_derivative = assert_two_derivatives_match_differences(
        recurrence, [x], [values(x.shape, seed=1)]
    )
    assert_compiles_right(second_derivative, x, slack=1000)
    assert sd.jit(sd.grad(recurrence)).program(x).arena_bytes < 5 * x.nbytes


@eagerly_and_compiled
def test_norms_and_distances_have_no_gradient_at_zero(transform):
    points = np.array([[0.0, 1], [3, 5]])
    gradient = transform(sd.grad(lambda x: sd.sum(sd.pairwise_distance(x, x))))(points)
    assert_allclose(gradient, [[-1.2, -1.6], [1.2, 1.6]])
    for norm in (sd.linalg.matrix_norm, lambda x: sd.linalg.vector_norm(x, ord=3)):
        assert_array_equal(transform(sd.grad(norm))(points * 0), 0)
