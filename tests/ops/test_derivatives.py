"""Each array operator's gradient rule against finite differences, and its conventions at kinks."""

import inspect
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd
from strida.core import dtypes
from strida.ops.registry import ArrayOperator
from tests.support.derivatives import backward_pass
from tests.support.operators import CASES, F32, F64, case, values

# A rule must not warn where the operator itself does not.
pytestmark = pytest.mark.filterwarnings("error")

STEP = 1e-6
NAN, INF = np.nan, np.inf
SMOOTH = [example for example in CASES if example.smooth and sd.ops.get(example.name).gradient]
SYMMETRIC = {"cholesky", "eigh", "eigvalsh"}
# For each result whose vectors may change sign, the axis that they lie along.
VECTORS = {"eigh": {1: -2}, "svd": {0: -2, 2: -1}}


def forward(example):
    return sd.ops.get(example.name).reference(example.inputs, example.attributes)


def weights(results):
    return [values(y.shape, seed=n).astype(y.dtype) for n, y in enumerate(results)]


def gradients(example, dys):
    results = backward_pass(example.name, example.inputs, example.attributes, dys)
    for spec, result in zip(example.specs, results, strict=True):
        if result is not None:
            assert dtypes.is_float(spec.dtype)
            assert (result.shape, result.dtype) == spec
    return [None if result is None else np.asarray(result) for result in results]


def aligned(name, results, originals):
    """The results, with each vector pointing the way that it did before the step."""
    results = list(results)
    for n, axis in VECTORS.get(name, {}).items():
        results[n] = results[n] * np.sign((results[n] * originals[n]).sum(axis, keepdims=True))
    return results


def differences(example, position, dys, function=forward):
    x, originals = example.inputs[position], function(example)

    def loss(step):
        inputs = list(example.inputs)
        inputs[position] = np.asarray(x + step)
        results = function(replace(example, inputs=tuple(inputs)))
        results = aligned(example.name, results, originals)
        return sum((y * dy).sum() for y, dy in zip(results, dys, strict=True))

    expected = np.zeros(x.shape)
    for element in np.ndindex(x.shape):
        step = np.zeros(x.shape)
        step[element] = STEP
        step = (step + step.mT) / 2 if example.name in SYMMETRIC else step
        expected[element] = (loss(step) - loss(-step)) / (2 * STEP)
    return expected


def assert_matches_differences(example, dys):
    for position, (x, dx) in enumerate(zip(example.inputs, gradients(example, dys), strict=True)):
        if x.dtype == F64:
            expected = differences(example, position, dys)
            assert_allclose(0 if dx is None else dx, expected, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("example", SMOOTH, ids=str)
def test_rule_matches_differences(example):
    assert_matches_differences(example, weights(forward(example)))


@pytest.mark.parametrize("shape", [(4, 2), (2, 4), (2, 3, 2)])
def test_full_factorisations_pass_gradients_through_the_vectors_that_are_determined(shape):
    rank = min(shape[-2:])
    for example in [case("svd", [shape], True), case("qr", [shape], "complete")]:
        dys = weights(forward(example))
        dys[0][..., rank:] = dys[-1][..., rank:, :] = 0
        assert_matches_differences(example, dys)


@pytest.mark.parametrize("name", sorted({example.name for example in SMOOTH}))
def test_narrow_and_mixed_types(name):
    """A float64 input gets a float64 gradient, even beside narrower inputs."""
    mixes = [(F32,), (F32, F64), (F64, F32), ("uint8", F64), (F64, "uint8"), (F64, "bool")]
    for example in (example for example in SMOOTH if example.name == name):
        may_mix = len(example.data) > 1 and not name.startswith(("conv", "dot_product"))
        for types in mixes if may_mix else mixes[:1]:
            narrow = example.astype(*types)
            with np.errstate(all="ignore"):
                dys = weights(forward(narrow))
                found = gradients(narrow, dys)
                exact = gradients(narrow.astype(F64), [dy.astype(F64) for dy in dys])
            for position in narrow.data:
                if found[position] is not None:
                    tolerance = 1e-12 if found[position].dtype == F64 else 1e-3
                    assert_allclose(found[position], exact[position], tolerance, tolerance)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_gradients_have_the_type_of_the_input(dtype):
    for example in SMOOTH:
        narrow = example.astype(dtypes.as_dtype(dtype))
        if not hasattr(np.linalg, example.name) or example.name in ("matmul", "vecdot", "diagonal"):
            gradients(narrow, weights(forward(narrow)))


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        # Ties share.
        (case("max", [[[1.0, 3, 3], [2, 2, 2]]], 1, False), [[[0, 0.5, 0.5], [1 / 3] * 3]]),
        (case("min", [[1.0, 1, 3]], None, True), [[0.5, 0.5, 0]]),
        (case("max", [[1.0, NAN, 3]], 0, False), [[0, 1, 0]]),
        (case("max", [[-INF, -INF]], 0, False), [[0.5, 0.5]]),
        (case("maximum", [[1.0, 2, 3], 2.0]), [[0, 0.5, 1], 1.5]),
        (case("minimum", [[1.0, 2, 3], 2.0]), [[1, 0.5, 0], 1.5]),
        # Beside a NaN, no input is the one that was chosen.
        (case("maximum", [[NAN, 1], [1, NAN]]), [0, 0]),
        (case("clip", [[NAN, 1, 1], [0, NAN, 0], [2, 2, NAN]]), [0, 0, 0]),
        # On a bound, the gradient goes to x.
        (case("clip", [[0.0, 1, 2, 3, 4], 1.0, 3.0]), [[0, 1, 1, 1, 0], 1, 1]),
        (case("abs", [[-1.0, 0, 1]]), [[-1, 0, 1]]),
        (case("hypot", [0.0, 0.0]), [0, 0]),
        (case("atan2", [0.0, 0.0]), [0, 0]),
        (case("logaddexp", [[-INF, -INF, INF], [-INF, 0, 0]]), [[0.5, 0, 1], [0.5, 1, 0]]),
        (case("pow", [0.0, [0.0, 1, 2]]), [1, [0, 0, 0]]),
        (case("pow", [[0.0, 0, 0, -2], [0, 1, 2, 3]]), [[0, 1, 0, 12], None]),
        (case("pow", [-3.0, 2.0]), [-6, NAN]),
        (case("pow", [1.0, np.int8(-128)]), [-128, None]),
        (case("prod", [[[2.0, 0, 3], [0, 5, 0]]], 1, None, False), [[[0, 6, 0], [0, 0, 0]]]),
        (case("cumulative_prod", [[2.0, 0, 3, 0, 5]], 0, None, False), [[1, 8, 0, 0, 0]]),
        (case("cumulative_prod", [[0.0, 2]], 0, None, True), [[3, 0]]),
        (case("det", [[[1.0, 2], [2, 4]]]), [[[4, -2], [-2, 1]]]),
        (case("eigvalsh", [np.eye(2)]), [np.eye(2)]),
        # No step on the way leaves the range of the type.
        (case("atan2", [np.float16(300), np.float16(400)]), [0.0016, -0.0012]),
        (case("atan2", [3e-200, 4e-200]), [1.6e199, -1.2e199]),
        (case("acosh", [1e200]), [1e-200]),
        (case("prod", [np.float16([300, 300, 300, 0.5])], 0, F64, False), [[45e3] * 3 + [INF]]),
        (case("cumulative_prod", [np.float16([300, 300])], 0, F64, False), [[301, 300]]),
        (case("mean", [np.ones(70000, np.float16)], 0, False), [np.float16(1 / 70000)]),
    ],
    ids=lambda value: value.name if hasattr(value, "name") else "",
)
def test_conventions(example, expected):
    with np.errstate(over="ignore"):
        found = gradients(example, [np.ones_like(y) for y in forward(example)])
    for dx, wanted in zip(found, expected, strict=True):
        if wanted is None:
            assert dx is None
        else:
            assert_allclose(dx, wanted, rtol=2e-3 if dx.itemsize == 2 else 1e-12)


@pytest.mark.parametrize(("descending", "expected"), [(False, [2, 1, 3]), (True, [1, 3, 2])])
def test_sorting_keeps_ties_in_order(descending, expected):
    (dx,) = gradients(case("sort", [[5.0, 4, 5]], 0, descending, True), [np.array([1.0, 2, 3])])
    assert_array_equal(dx, expected)


def test_integers_have_no_gradient():
    for example in SMOOTH:
        if example.name in ("gather", "scatter_add", "concat", "stack", "multiply", "sum"):
            whole = example.astype("int32")
            assert gradients(whole, weights(forward(whole))) == [None] * len(whole.inputs)


def test_every_rule_is_covered():
    operators = map(sd.ops.get, sd.ops.names())
    with_rules = {op.name for op in operators if isinstance(op, ArrayOperator) and op.gradient}
    assert with_rules == {example.name for example in SMOOTH if example.inputs[0].size}


@pytest.mark.parametrize("name", sorted({example.name for example in SMOOTH}))
def test_a_rule_names_its_parameters_as_it_declares_them(name):
    """Values are passed by position, so this catches two that were swapped."""
    for derivative in sd.ops.get(name).gradient:
        assert list(inspect.signature(derivative.rule).parameters) == ["f", "dy", *derivative.reads]
