"""Every elementwise operator, compiled, against NumPy on all pairs of awkward values."""

import itertools

import numpy as np
import pytest

import strida as sd
from strida.core import dtypes
from strida.core.spec import Spec
from strida.ops.attributes import NO_ATTRIBUTES
from strida.ops.elementwise import BINARY, OPERATORS, TERNARY
from strida.tensor.dispatch import emit
from tests.support.gpus import run_merged
from tests.support.graphs import run_compiled, run_eagerly, step_names

TYPES = [dtypes.as_dtype(name) for name in dtypes.ORDERED]
# NumPy itself gives either zero for these, depending on the type and the processor.
ANY_ZERO = ("clip", "maximum", "minimum", "sign")


@np.errstate(all="ignore")
def awkward(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        small = [n for n in (-7, -2, -1, 0, 1, 2, 3, 7, 8, 31, 64, 100) if n >= low]
        return np.array([low, low + 1, high - 1, high, *small], dtype)
    info = dtypes.float_info(dtype)
    sizes = [0, 1e-3, 0.3, 0.5, 1, 1.5, 2, 2.5, 3, 7.25, 50, 1e4, 1e9, np.inf, info.max, info.tiny]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], float).astype(dtype)


def arity(name):
    return 3 if name in TERNARY else 2 if name in BINARY else 1


def is_defined(name, *types):
    try:
        sd.ops.get(name).infer([Spec((), dtype) for dtype in types], NO_ATTRIBUTES)
    except sd.DTypeError:
        return False
    return True


def assert_close(name, result, wanted, ulps):
    assert result.dtype == wanted.dtype, name
    if not dtypes.is_float(wanted.dtype):
        np.testing.assert_array_equal(result, wanted, name)
        return
    info = dtypes.float_info(wanted.dtype)
    result, wanted = result.astype(float), wanted.astype(float)
    # A logarithm of a sum can cancel, as can the 1 + erf that normal_cdf stands for.
    floor = float(info.eps if name in ("logaddexp", "normal_cdf") else info.smallest_subnormal)
    np.testing.assert_allclose(result, wanted, ulps * float(info.eps), 2 * floor, err_msg=name)
    if name not in ANY_ZERO:
        np.testing.assert_array_equal(*(np.signbit(y[wanted == 0]) for y in (result, wanted)), name)


def compiled_and_eager(f, operands, device):
    """Both values of each result that `f` yields."""

    def listed(*xs):
        return list(f(*xs))

    if device is None or device.is_host:
        results = run_compiled(listed, *operands)
    else:
        results = run_merged(f, *operands, device=device)
    return zip(results, run_eagerly(listed, *operands), strict=True)


def assert_agree(names, operands, device=None):
    def f(*xs):
        return (emit(name, xs[: arity(name)], NO_ATTRIBUTES) for name in names)

    for name, pair in zip(names, compiled_and_eager(f, operands, device), strict=True):
        # OpenCL allows a driver's own functions this much.
        assert_close(name, *pair, ulps=4 if device is None or device.is_host else 16)


def grid(*types):
    return [part.ravel() for part in np.meshgrid(*map(awkward, types))]


@pytest.mark.parametrize("name", ["int8", "uint64", "float16", "float32", "float64"])
def test_operators_give_numpys_results_on_a_gpu(name, gpu):
    test_operators_give_numpys_results(np.dtype(name), gpu)


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.slow
def test_operators_give_numpys_results(dtype, device=None):
    names = [name for name in OPERATORS if is_defined(name, *[dtype] * arity(name))]
    if not dtypes.is_float(dtype):
        # NumPy refuses negative powers, and leaves the reciprocal of zero to the processor.
        names = [name for name in names if name not in ("pow", "reciprocal")]
    assert_agree([name for name in names if arity(name) < 3], grid(dtype, dtype), device)
    assert_agree(list(TERNARY), grid(dtype, dtype, dtype), device)


def test_mixed_types_promote_as_in_numpy():
    mixed = ["bool", "int8", "uint8", "int64", "uint64", "float16", "float32"]
    for pair in itertools.permutations(map(np.dtype, mixed), 2):
        assert_agree(["add", "less", "equal", "divide", "maximum"], grid(*pair))


@pytest.mark.slow
def test_conversions(device):
    def f(*xs):
        return (sd.astype(x, other) for other in TYPES for x in xs)

    # What an integer type makes of a float that it cannot hold is left to the processor.
    held = np.array([0, 0.4, 1, 2.5, 3.5, 100.9, 127])
    xs = [held.astype(dtype) if dtypes.is_float(dtype) else awkward(dtype) for dtype in TYPES]
    xs = [np.resize(x, max(map(len, xs)) + 1) for x in xs]
    names = [f"{dtype} to {other}" for other in TYPES for dtype in TYPES]
    for name, pair in zip(names, compiled_and_eager(f, xs, device), strict=True):
        np.testing.assert_array_equal(*pair, name, strict=True)


@np.errstate(all="ignore")
def test_every_float16_tie_rounds_as_in_numpy(device):
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = np.append((halves[:-1] + halves[1:]) / 2, np.float32([65520, -65520, 3e38, 1e-45]))
    x = np.concatenate([halves, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    [result] = run_compiled(lambda x: [sd.astype(x, sd.float16)], x, device=device)
    np.testing.assert_array_equal(result, x.astype(np.float16), strict=True)
    np.testing.assert_array_equal(np.signbit(result), np.signbit(x))


def test_float32_sines_are_right_for_angles_of_any_size():
    x = np.float32(10 ** np.random.default_rng(0).uniform(-3, 12, 5000))
    for result, function in zip(
        run_compiled(lambda x: [sd.sin(x), sd.cos(x)], x), [np.sin, np.cos], strict=True
    ):
        np.testing.assert_allclose(result, function(x.astype(float)), rtol=2e-7)


def test_every_float_operator_has_a_kernel():
    names = [name for name in OPERATORS if is_defined(name, *[sd.float32] * arity(name))]
    steps = step_names(
        lambda x: [emit(n, [x] * arity(n), NO_ATTRIBUTES) for n in names], np.ones(3, "f4")
    )
    assert not [step for step in steps if "host" in step]
