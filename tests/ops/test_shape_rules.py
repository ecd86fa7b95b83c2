"""Each array operator's shape rule against what the operator computes."""

from itertools import product

import numpy as np
import pytest

import strida as sd
from strida.core import dtypes
from strida.core.errors import NUMPY_ERRORS
from strida.core.spec import UNKNOWN
from strida.ops.registry import ArrayOperator
from tests.support.operators import CASES, case

# Only shapes and types count here, and converted values may leave a function's domain.
pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning"),
]

TYPES = [dtypes.as_dtype(name) for name in dtypes.ALL]
FIRST_CASES = {example.name: example for example in reversed(CASES)}
REDUCTIONS = ["mean", "max", "min", "all", "any", "argmax", "argmin", "count_nonzero"]
SQUARE = ["det", "slogdet", "inv", "eig", "eigvals", "eigh", "eigvalsh"]
M = (2, 3)


def assert_rule_agrees(example):
    operator = sd.ops.get(example.name)
    try:
        specs = operator.infer(example.specs, example.attributes)
    except sd.DTypeError:
        with pytest.raises(TypeError):
            operator.reference(example.inputs, example.attributes)
        return
    try:
        results = operator.reference(example.inputs, example.attributes)
    except np.linalg.LinAlgError:
        # Conversion to bool makes a matrix singular, which no shape rule can know.
        assert example.inputs[0].dtype == bool
        return
    for spec, result in zip(specs, results, strict=True):
        extents = zip(spec.shape, result.shape, strict=True)
        shape = tuple(found if size == UNKNOWN else size for size, found in extents)
        assert (shape, spec.dtype) == (result.shape, result.dtype), example.specs


@pytest.mark.parametrize("example", CASES, ids=str)
def test_rule_agrees_in_every_type(example):
    assert sd.ops.get(example.name).infer(example.specs, example.attributes)
    assert_rule_agrees(example)
    for dtype in TYPES:
        assert_rule_agrees(example.astype(dtype))


@pytest.mark.parametrize("name", [name for name, c in FIRST_CASES.items() if len(c.data) > 1])
def test_rule_agrees_in_mixed_types(name):
    for types in product(TYPES, repeat=2):
        assert_rule_agrees(FIRST_CASES[name].astype(*types))


@pytest.mark.parametrize("name", ["astype", "sum", "prod", "cumulative_sum", "cumulative_prod"])
def test_rule_agrees_for_every_requested_type(name):
    for given, wanted in product(TYPES, repeat=2):
        attributes = (wanted,) if name == "astype" else (0, wanted, True)
        assert_rule_agrees(case(name, [M], *attributes).astype(given))


REFUSED = [
    case("add", [M, (2,)]),
    case("less", [(0,), (2,)]),
    case("clip", [M, (), (2,)]),
    case("where", [[True, False], M, M]),
    case("bitwise_and", [M, M]),
    case("subtract", [[True], [True]]),
    case("astype", [[1j]], np.dtype("float64")),
    *[case(name, [M], axis, False) for name in REDUCTIONS for axis in [2, -3, (0, -2), 1.0, True]],
    *[case(name, [()], axis, False) for name in REDUCTIONS for axis in [1, (0,), False]],
    *[case(name, [(0, 3)], 0, False) for name in ["max", "min", "argmax", "argmin"]],
    *[case(name, [M], axis, None, False) for name in ["sum", "prod"] for axis in [2, (1, 1)]],
    *[case("cumulative_sum", [M], axis, None, True) for axis in [2, None, (0, 1)]],
    case("cumulative_prod", [()], 0, None, False),
    *[case("index", [M], key) for key in [(2,), (0, 0, 0), (1.5,), (slice(0, 1, 0),)]],
    *[case("reshape", [M], to) for to in [(4,), (-1, -1), (-2, 3), (-1, 4), (-1, 0), (6.0,)]],
    case("reshape", [(0, 3)], (0, -1)),
    *[case("squeeze", [(1, 3)], axis) for axis in [1, 2, (0, 0)]],
    case("squeeze", [()], 0),
    *[case("expand_dims", [M], axis) for axis in [3, -4, (0, 0), None]],
    *[case("permute_dims", [M], axes) for axes in [(0,), (0, 0), (0, 2)]],
    *[case("broadcast_to", [M], to) for to in [(3,), (2, 1), (4, 3), (-1, 2, 3)]],
    *[case("flip", [M], axis) for axis in [2, (0, 0)]],
    *[case(name, [(3,)], 0) for name in ["diagonal", "tril", "triu"]],
    *[case(name, [M], 0.5) for name in ["diagonal", "tril", "triu"]],
    *[case("embed", [shape], M, "index", ((1,),)) for shape in [(2,), (1, 3)]],
    case("embed", [(3,)], M, "index", ((2,),)),
    case("embed", [()], (-1,), "main_diagonal", ()),
    case("copy", [M], "K"),
    *[case("concat", shapes, 0) for shapes in [[M, (2, 2)], [M, (3,)], [(), ()]]],
    case("concat", [M, M], 2),
    *[case("stack", shapes, 0) for shapes in [[M, (1, 3)], [(), (1,)]]],
    case("stack", [M, M], 3),
    *[case("tile", [M], counts) for counts in [(-2,), (2, -1), (1.5,)]],
    case("repeat", [M], -1, 0),
    case("repeat", [M], 2, 2),
    *[case("repeat_each", [M, counts], 1) for counts in [[1, 2], [[1, 2, 3]], [1.0]]],
    *[case("roll", [M], *pair) for pair in [((1,), (2,)), ((1, 2), (0,)), ((1.5,), (0,))]],
    *[case("gather", [M, indices], (True,)) for indices in [[0.0], [True, False]]],
    case("gather", [(), [0]], (True,)),
    case("gather", [(3,), [0]], (False, True)),
    case("gather", [M, [0, 1], [0, 1, 2]], (True, True)),
    *[case("scatter_add", [shape, [0, 1]], (4,), (True,)) for shape in [(3,), (2, 2), (1, 2)]],
    *[case("scatter_add", [(), indices], (2,), (True,)) for indices in [[0.0], [True, False]]],
    case("scatter_add", [(1, 2), 0], M, (False, True)),
    case("scatter", [(3,), (3,), [0, 1]], (True,)),
    case("scatter", [(3,), (), [0.0]], (True,)),
    case("scatter_add", [(2,), 0], (3,), (True,)),
    case("scatter_add", [(), [0]], (-1,), (True,)),
    *[case(name, [x], -2, False, True) for name in ["sort", "argsort"] for x in [(), (3,)]],
    case("searchsorted", [M, (2,)], "left"),
    case("searchsorted", [(3,), (2,)], "middle"),
    case("nonzero", [()]),
    *[case("matmul", shapes) for shapes in [[M, M], [(), (1,)], [(2, 1, 3), (3, 3, 1)]]],
    *[case("vecdot", shapes) for shapes in [[M, (1,)], [(), ()], [M, (3, 3)]]],
    *[case(name, [shape]) for name in SQUARE for shape in [M, (3,)]],
    case("cholesky", [M], False),
    case("qr", [(3,)], "reduced"),
    case("qr", [M], "thin"),
    case("svd", [(3,)], True),
    case("svdvals", [(3,)]),
    *[case("pinv", shapes) for shapes in [[(3,), ()], [M, (1,)], [(2, *M), (3,)], [(0, 3), (2,)]]],
    *[case("solve", shapes) for shapes in [[M, (2,)], [(2, 2), (3,)], [(2, 2), ()]]],
    case("solve", [(2, 2, 2), (3, 2, 1)]),
]


@pytest.mark.parametrize("example", REFUSED, ids=str)
def test_both_refuse(example):
    operator = sd.ops.get(example.name)
    with pytest.raises(sd.StridaError):
        operator.infer(example.specs, example.attributes)
    with pytest.raises(NUMPY_ERRORS):
        operator.reference(example.inputs, example.attributes)


def test_only_extents_that_depend_on_the_data_are_unknown():
    for example in CASES:
        specs = sd.ops.get(example.name).infer(example.specs, example.attributes)
        depends = example.name.startswith(("unique", "nonzero", "repeat_each"))
        assert any(UNKNOWN in spec.shape for spec in specs) == depends, example


def test_every_operator_has_a_case():
    names = {name for name in sd.ops.names() if isinstance(sd.ops.get(name), ArrayOperator)}
    assert names == set(FIRST_CASES)
