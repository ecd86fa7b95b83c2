import operator

import numpy as np
import pytest

import strida as sd
from strida.kernel.lang import values
from strida.kernel.lang.types import INT32, UINT8, Type
from strida.kernel.lang.values import constant, take
from tests.support.kernels import run

SPECIALS = np.array([np.nan, -np.inf, -1.5, -0.0, 0.0, 1e-45, 2.5, np.inf], np.float32)
INTEGERS = np.array([-128, -7, -1, 0, 1, 2, 100, 127], np.int8)


@pytest.mark.parametrize("numbers", [SPECIALS, INTEGERS, INTEGERS.view(np.uint8)])
@pytest.mark.parametrize(
    "name", ["add", "sub", "mul", "lt", "ge", "eq", "ne", "minimum", "maximum"]
)
@np.errstate(all="ignore")
def test_operators_agree_with_numpy(name, numbers):
    a, b, result = np.repeat(numbers, 8), np.tile(numbers, 8), np.empty(64, numbers.dtype)
    ours, numpys = (getattr(operator, name, None) or getattr(home, name) for home in (values, np))
    run(
        lambda a, b, out: out.store(ours(a.load(64), b.load(64)).to(out.element_type)), a, b, result
    )
    np.testing.assert_array_equal(result, numpys(a, b).astype(result.dtype))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
@np.errstate(all="ignore")
def test_half_types_convert_as_numpy_does(name):
    half = getattr(sd, name)
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 3 * 2.0**-11, 65520, 3.4e38, 6e-8, 0.1]
    x = np.concatenate([SPECIALS, np.array(ties, np.float32)])
    result = np.empty_like(x)
    run(lambda x, out: out.store(x.load(16).to(Type.of(half)).to(out.element_type)), x, result)
    np.testing.assert_array_equal(result, x.astype(half).astype(np.float32))


@pytest.mark.parametrize("count", [1, 3, 8, 16])
def test_take_picks_from_many_vectors(count):
    x, result = np.arange(40, dtype=np.int32) * 3, np.empty(count, np.int32)
    lanes = np.random.default_rng(count).integers(0, 40, count).tolist()
    run(
        lambda x, out: out.store(take([(x + n).load(8) for n in range(0, 40, 8)], lanes)), x, result
    )
    np.testing.assert_array_equal(result, x[lanes])


def test_known_integers_fold_with_no_kernel():
    assert ((constant(7) + 5) * 2 // 5 - 1).known == 3


def test_types_do_not_mix_silently():
    with pytest.raises(TypeError, match="do not match"):
        constant(1, INT32) + constant(1)


def test_a_value_cannot_steer_python():
    with pytest.raises(TypeError, match="use `when` or `where`"):
        bool(constant(1) < 2)


def test_a_fraction_is_not_an_integer():
    with pytest.raises(TypeError, match="is not a value of int32"):
        constant(10, INT32) * 1.5


def test_known_integers_wrap_as_they_do_at_run_time():
    assert (constant(200, UINT8) + 100).known == 44
    assert constant(200).to(Type("int", 8)).known == -56


@pytest.mark.parametrize("x", [SPECIALS, INTEGERS, INTEGERS.view(np.uint8)])
def test_abs(x):
    result = np.empty_like(x)
    run(lambda x, out: out.store(abs(x.load(8))), x, result)
    np.testing.assert_array_equal(result, np.abs(x))
