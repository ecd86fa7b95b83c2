import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import special

import strida as sd
from strida.functions import arithmetic

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

A = np.int32([[1, 2], [7, 4]])
B = np.int32([[3, 2], [1, 5]])
ARITHMETIC = [
    "add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor",
    "lshift", "rshift",
]  # fmt: skip
OPERATORS = [*ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"]


@pytest.mark.parametrize("name", sorted(set(arithmetic.__all__) - {"clip", "erf", "where"}))
def test_each_function_is_numpys_of_that_name(name):
    function = getattr(sd, name)
    inputs = [A, B] if "bitwise" in name else [A / 4 - 0.6, B / 2]
    inputs = inputs[: function.__code__.co_argcount]
    expected = getattr(np, name)(*inputs)
    for given in (inputs, map(sd.asarray, inputs)):
        assert_array_equal(np.asarray(function(*given)), expected, strict=True)


@pytest.mark.parametrize("name", OPERATORS)
def test_operators_work_from_either_side(name):
    function = getattr(operator, f"__{name}__")
    for a, b in [(sd.asarray(A), B), (A, sd.asarray(B)), (A.tolist(), sd.asarray(B))]:
        result = function(a, b)
        assert type(result) is sd.Tensor
        assert_array_equal(np.asarray(result), function(A, B))


@pytest.mark.parametrize("name", ARITHMETIC)
def test_each_augmented_assignment_writes_its_own_result(name):
    update, x = getattr(operator, f"__i{name}__"), A.astype(float if name == "truediv" else int)
    expected = update(x.copy(), B)
    update(sd.asarray(x), sd.asarray(B))
    assert_array_equal(x, expected)


@pytest.mark.parametrize(
    ("name", "number", "expected"),
    [
        ("uint8", 2, "uint8"),
        ("uint8", 2.0, "float64"),
        ("float16", 2.0, "float16"),
        ("bfloat16", 2.0, "bfloat16"),
        ("float32", 2j, "complex64"),
        ("bool", True, "bool"),
        ("float32", np.float64(2), "float64"),
    ],
)
@pytest.mark.parametrize("size", [1, arithmetic.LARGE])
def test_python_numbers_are_weakly_typed(name, number, expected, size):
    x = sd.ones(size, dtype=name)
    assert (x * number).dtype == (number * x).dtype == sd.result_type(x, number) == expected


def test_large_results_are_numpys_and_never_share_memory():
    x = np.random.default_rng(0).random((arithmetic.LARGE // 8, 8), np.float32)
    pairs = [(x, x), (x, x[0]), (x, x[:, :1]), (x.T, x.T), (x, np.stack([x, x]))]
    results = [sd.asarray(a) - sd.asarray(b * 2) for a, b in pairs]
    for result, (a, b) in zip(results, pairs, strict=True):
        assert_array_equal(np.asarray(result), -a if a is b else a - b * 2, strict=True)


def test_other_objects_get_their_turn():
    x = sd.ones(2)
    assert (x == None) is False  # noqa: E711
    with pytest.raises(TypeError, match="unsupported operand"):
        x + object()


def test_clip_keeps_the_type_of_x():
    x = sd.asarray([0, 100, 255], dtype=sd.uint8)
    for low, high in [(-5, 200), (sd.asarray(-5), sd.asarray([300, 300, 200])), (None, 200)]:
        clipped = sd.clip(x, low, high)
        assert (clipped.dtype, clipped.tolist()) == (sd.uint8, [0, 100, 200])


def test_erf_takes_any_real_array():
    for x in (A, np.float32([[-1, 0.5], [3, 9]]).T, np.ones((0, 2)), np.float64(0.25)):
        expected = special.erf(x)
        np.testing.assert_allclose(sd.erf(x), expected, rtol=3e-7, strict=True)
