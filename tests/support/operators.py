"""Example calls of every array operator. The values are the same in each run."""

import math
import random
from dataclasses import dataclass, replace

import numpy as np

from strida import ops
from strida.core.spec import Spec
from strida.ops.attributes import NO_ATTRIBUTES, BasicIndex, DiagonalOffset
from strida.ops.elementwise import BINARY, UNARY

# The inputs that are conditions, indices, counts or tolerances, and so keep their type.
_CONTROLS = {
    **dict.fromkeys(["narrow", "where"], range(1)),
    "add_slices": range(64),
    "scatter": range(2, 64),
    **dict.fromkeys(["gather", "scatter_add", "repeat_each", "pinv"], range(1, 64)),
}


@dataclass(frozen=True, eq=False)
class Case:
    name: str
    inputs: tuple[np.ndarray, ...]  # Read-only. Data is float64 where the operator takes floats.
    attributes: tuple
    smooth: bool = True  # Whether a small step crosses no kink, and picks no arbitrary vectors.

    def __str__(self):
        shapes = ["x".join(map(str, x.shape)) or "0d" for x in self.inputs]
        return "-".join([self.name, *shapes, *map(str, self.attributes)]).replace(" ", "")

    @property
    def specs(self):
        return [Spec(x.shape, x.dtype) for x in self.inputs]

    @property
    def data(self):
        """The positions of the inputs that may have any type."""
        return [n for n in range(len(self.inputs)) if n not in _CONTROLS.get(self.name, ())]

    def astype(self, *dtypes):
        """With the data in these types, which repeat if there are more inputs."""
        inputs = list(self.inputs)
        for count, n in enumerate(self.data):
            dtype = np.dtype(dtypes[count % len(dtypes)])
            inputs[n] = np.asarray(abs(inputs[n]) if dtype.kind == "u" else inputs[n]).astype(dtype)
        return replace(self, inputs=tuple(inputs))


def values(shape, low=0.5, high=2.5, signed=True, seed=0):
    """Magnitudes between two bounds, and well apart from each other."""
    rng, size = np.random.default_rng([seed, *shape]), math.prod(shape)
    steps = (rng.permutation(size) + rng.uniform(0.2, 0.8, size)) / max(size, 1)
    signs = rng.choice([-1, 1], size) if signed else 1
    return ((low + (high - low) * steps) * signs).reshape(shape)


def case(name, inputs, *attributes, smooth=True, **domain):
    """Each input is an array, or a shape to fill with values."""
    seed = random.Random(name).getrandbits(32)
    arrays = tuple(
        values(x, seed=seed + n, **domain) if isinstance(x, tuple) else np.array(x)
        for n, x in enumerate(inputs)
    )
    for array in arrays:
        array.setflags(write=False)
    return Case(name, arrays, ops.get(name).record(*attributes), smooth)


def invertible(shape):
    return values(shape) + 3 * shape[-1] * np.eye(shape[-1])


def positive_definite(shape):
    return invertible(shape) @ invertible(shape).mT / 16


F32, F64 = np.dtype("float32"), np.dtype("float64")
ALL = slice(None)
TIED = [[2.0, 0.0, 2.0], [-1.0, 0.0, -1.0]]
SHAPES = [(2, 3), (), (0, 3)]
PAIRS = [[(2, 3), (2, 3)], [(2, 1, 3), (2, 1)], [(), (3,)], [(3,), ()], [(), ()], [(0, 3), (1, 3)]]
TRIPLES = [[(2, 3)] * 3, [(2, 1), (3,), ()], [(), (2, 1), (3,)], [()] * 3, [(0, 3), (3,), (1, 1)]]
DOMAINS = {
    **{name: {"low": 0.1, "high": 0.9} for name in ["acos", "asin", "atanh", "tan"]},
    **{name: {"signed": False} for name in ["log", "log10", "log1p", "log2", "pow", "sqrt"]},
    "acosh": {"low": 1.2, "signed": False},
}
# (shape, axis, keepdims)
REDUCTION_CASES = [
    ((2, 3), None, False), ((2, 3), None, True), ((2, 3), 0, None), ((2, 3, 2), -2, True),
    ((2, 3, 2), (0, 2), False), ((2, 3, 2), (-1, 1), True), ((2, 3), (), False),
    ((2, 1), 1, False), ((0, 3), 1, False), ((), None, False), ((), (), True), ((), -1, False),
]  # fmt: skip
EMPTY_REDUCTION_CASES = [((0, 3), 0, False), ((2, 0), None, True)]
LINES = [((4,), 0), ((2, 3), 0), ((2, 3, 2), -2), ((2, 1), -1), ((0, 3), 0), ((0, 3), 1)]
SQUARES = [(3, 3), (2, 2, 2), (1, 1), (0, 2, 2), (0, 0)]
MATRICES = [(3, 3), (4, 2), (2, 4), (2, 3, 2), (2, 2, 3), (1, 3), (0, 3, 2), (0, 2), (2, 0)]
# (shape, indices, key)
GATHERS = [
    ((4,), [[3, 0, 3, -1]], (True,)),
    ((2, 3), [[[2, 0], [0, 0]]], (False, True)),
    ((3, 2), [1], (True,)),
    ((3,), [1], (True,)),
    ((2, 3, 2), [[[0], [1]], [2, 0, 2]], (True, True)),
    ((2, 2, 3), [[1, 1, 0], [0, 0, 2]], (False, True, True)),
    ((2, 3, 2), [[0, 1, 1, 1], 0], (True, False, True)),
    ((1, 2, 3, 2), [[0, 1], [1, 1]], (False, True, False, True)),
    ((3, 2), [np.array([2, 2], np.uint64)], (True,)),
    ((3, 2), [np.zeros(0, np.int8)], (True,)),
]


def _elementwise():
    for name in UNARY | BINARY:
        for shapes in PAIRS if name in BINARY else zip(SHAPES):
            made = case(name, shapes, **DOMAINS.get(name, {}))
            yield made.astype("uint8") if name.startswith("bitwise") else made
    for shapes in TRIPLES:
        yield case("clip", shapes)
        yield case("where", [values(shapes[0]) > 0, *shapes[1:]])
    yield case("pow", [(2, 3), [2, 0, 3]])
    yield case("pow", [[2, 1, 3], (2, 3)], signed=False)
    for name in ["maximum", "minimum", "hypot", "copysign"]:
        yield case(name, [TIED, [2.0, 0.0, -1.0]], smooth=False)
    for shape in SHAPES:
        yield case("astype", [shape], F64)
        yield from (case(name, [shape]) for name in ("erf", "sigmoid", "normal_cdf"))
        yield case("stop_gradient", [shape])
    yield case("narrow", [np.int64(100)], np.dtype("int8"))
    for dtype in ["float32", "int16", "bool", "complex64"]:
        yield case("astype", [(2, 3)], np.dtype(dtype), smooth=False)


def _reductions():
    for shape, axis, keepdims in REDUCTION_CASES + EMPTY_REDUCTION_CASES:
        for name in ["sum", "prod"]:
            yield case(name, [shape], axis, None, keepdims)
        for name in ["mean", "all", "any", "count_nonzero"]:
            yield case(name, [shape], axis, keepdims)
    for name in ["softmax", "log_softmax"]:
        yield case(name, [(2, 3)], -1, True)
        yield case(name, [(2, 3, 4)], (2, 0), True)
        yield case(name, [(3, 2)], None, False, smooth=False)  # The rule reads the second result.
        yield case(name, [()], (), True)
    for name in ["var", "std"]:
        yield case(name, [(2, 3)], None, 0.0, False)
        yield case(name, [(2, 3, 4)], (0, -1), 1, True)
        yield case(name, [(3, 4)], 0, 0.5, False)
    for name in ["max", "min", "argmax", "argmin"]:
        for shape, axis, keepdims in REDUCTION_CASES:
            yield case(name, [shape], axis, keepdims)
        yield case(name, [TIED], 1, False, smooth=False)
    for name in ["cumulative_sum", "cumulative_prod"]:
        for shape, axis in LINES:
            yield case(name, [shape], axis, None, False)
            yield case(name, [shape], axis, None, True)
    for name in ["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"]:
        yield case(name, [(2, 5)], None, -1, "backward")
        yield case(name, [(3, 2)], 6, 0, "ortho")
    with_zeros = [[2.0, 0.0, 3.0, 4.0], [0.0, 5.0, 0.0, 2.0], [1.5, 2.0, 3.0, 0.0]]
    for name in ["sum", "prod", "cumulative_sum", "cumulative_prod"]:
        yield case(name, [with_zeros], 1, F64, True)
        for dtype in ["float32", "float16", "int16"]:
            yield case(name, [(2, 3)], 0, np.dtype(dtype), False, smooth=False)


def _views():
    keys = [(1,), (-1, 2), (ALL, slice(None, None, -2)), (None, 0, None), (slice(1, 1),), ()]
    calls = {
        "index": [*[((2, 3), key) for key in keys], ((), ()), ((), (None,))],
        "reshape": [((2, 3), (3, 2)), ((2, 3), -1), ((2, 3), (1, -1, 2)), ((), (1, 1)),
                    ((1,), ()), ((0, 3), (3, -1))],
        "squeeze": [((1, 3, 1), None), ((1, 3, 1), -1), ((1, 3, 1), (2, 0)), ((1, 0), 0),
                    ((), None), ((1, 2), ())],
        "expand_dims": [((2, 3), 2), ((2, 3), -2), ((2, 3), (0, -1)), ((), 0), ((0,), 0)],
        "permute_dims": [((2, 3, 2), None), ((2, 3, 4), (1, -1, 0)), ((), ()), ((0, 3), (1, 0))],
        "broadcast_to": [((3,), (2, 3)), ((2, 1), (2, 2, 3)), ((), (2,)), ((), ()), ((1,), 3),
                         ((1, 3), (0, 3)), ((0,), (2, 0)), ((3,), (1, 3))],
        "flip": [((2, 3), None), ((2, 3), -1), ((2, 3, 2), (2, 0)), ((), None), ((0, 3), 0)],
        "diagonal": [((3, 3), 0), ((2, 4), 1), ((2, 3, 2), -1), ((2, 3), 5), ((0, 3), 0)],
        "main_diagonal": [((2, 3),), ((2, 3, 2),), ((3,),), ((),), ((0, 3),)],
    }  # fmt: skip
    for name, rows in calls.items():
        for shape, *attributes in rows:
            yield case(name, [shape], *attributes)
    yield case("add_slices", [(3,), (2, 2), (0, 3)], (2, 3), ((1,), (ALL, slice(2)), (slice(0),)))
    yield case("embed", [(3,)], (2, 3), "index", BasicIndex((1,)))
    yield case("embed", [()], (2, 3), "index", BasicIndex((ALL, slice(1, None))))
    yield case("embed", [(2, 1)], (2, 2, 3), "diagonal", DiagonalOffset(1))
    yield case("embed", [(2,)], (2, 3), "main_diagonal", NO_ATTRIBUTES)


def _arranging():
    triangles = [((3, 3), 0), ((2, 4), 1), ((2, 3, 2), -1), ((2, 3), 9), ((0, 3), 0)]
    calls = {
        "copy": [((2, 3), "C"), ((2, 3), "F"), ((), "C"), ((0, 3), "F")],
        "tile": [((2, 3), (2, 1)), ((2, 3), (2,)), ((2,), (2, 1, 2)), ((), (3,)), ((), ()),
                 ((2, 3), (0, 2)), ((0, 3), (2, 2))],
        "tril": triangles,
        "triu": triangles,
        "repeat": [((3,), 2, 0), ((2, 3), 3, -1), ((2, 3), 2, 0), ((2, 3), 0, 1), ((0, 3), 2, 0),
                   ((), 2, 0)],
        "roll": [((5,), (2,), (0,)), ((2, 3), (-4,), (-1,)), ((2, 3), (1, 2), (0, 1)),
                 ((4,), (1, 2), (0, 0)), ((), (), ()), ((0, 3), (1,), (0,)),
                 ((0, 3), (1, 1), (0, 1))],
    }  # fmt: skip
    for name, rows in calls.items():
        for shape, *attributes in rows:
            yield case(name, [shape], *attributes)
    yield case("positions", [], (2, 3), np.dtype("int32"))
    yield case("extent", [], 7, np.dtype("float32"))
    yield case("concat", [(2, 3), (1, 3)], 0)
    yield case("concat", [(2, 1), (2, 0), (2, 3), (2, 2)], -1)
    yield case("concat", [(3,)], 0)
    for shape, count, axis in [((2, 3), 2, 0), ((2, 3), 4, -1), ((), 2, 0), ((0, 3), 1, -2)]:
        yield case("stack", [shape] * count, axis)
    for counts in [[2, 0, 1], [2], 2, [True, False, True], np.array([1, 1, 2], np.uint64)]:
        yield case("repeat_each", [(2, 3), counts], -1)
    yield case("repeat_each", [(), [2]], 0)


def _indexing():
    for shape, indices, key in GATHERS:
        yield case("gather", [shape, *indices], key)
        rest = iter(indices)
        gathered = np.zeros(shape)[tuple(next(rest) if taken else ALL for taken in key)]
        yield case("scatter_add", [gathered.shape, *indices], shape, key)
        yield case("scatter", [shape, gathered.shape, *indices], key)
    yield case("scatter", [(3, 2), (2,), [0, 2, 0]], (True,))
    yield case("scatter", [(3, 2), (), [0, 2]], (True,))
    yield case("scatter_add", [(2,), [0, 2, 0]], (3, 2), (True,))
    yield case("scatter_add", [(2,), [[0, 2], [0, 1], [1, 1]]], (3,), (True,))
    yield case("scatter_add", [(), [0, 2, 0]], (3, 2), (True,))


def _searching():
    for name in ["sort", "argsort"]:
        for shape, axis in LINES:
            yield case(name, [shape], axis, False, True)
            yield case(name, [shape], axis, True, False)
        yield case(name, [TIED], -1, True, True, smooth=False)
    for x in [*SHAPES, TIED]:
        yield case("searchsorted", [[0.0, 1.0, 1.0, 2.0], x], "left")
        yield case("searchsorted", [(0,), x], "right")
        yield case("isin", [x, [2.0, 0.0]], False)
        yield case("isin", [x, ()], True)
        for name in ["unique_values", "unique_counts", "unique_inverse", "unique_all"]:
            yield case(name, [x])
    for x in [(3,), (0, 3), TIED]:
        yield case("nonzero", [x])


def _products():
    for shapes in [
        [(2, 3), (3, 4)], [(3,), (3,)], [(3,), (3, 2)], [(2, 3), (3,)], [(3,), (2, 3, 2)],
        [(2, 2, 3), (3,)], [(2, 2, 3), (3, 2)], [(2, 3), (2, 3, 1)], [(2, 1, 2, 3), (3, 3, 1)],
        [(2, 0), (0, 3)], [(0, 2, 3), (3, 2)], [(1,), (1, 1)],
    ]:  # fmt: skip
        yield case("matmul", shapes)
    for shapes in [[(3,), (3,)], [(2, 3), (3,)], [(2, 1, 3), (2, 3)], [(2, 0), (0,)]]:
        yield case("vecdot", shapes)


def _convolutions():
    yield case("conv", [(2, 4, 5), (6, 2, 3)], (2,), ((1, 2),), (1,), 2, False)
    yield case("conv", [(1, 2, 4, 3), (3, 2, 2, 2)], (1, 1), ((0, 0), (3, 0)), (2, 1), 1, False)
    yield case("conv", [(1, 1, 1), (2, 1, 1)], (3,), ((1, 0),), (1,), 1, False)
    yield case("dot_product_attention", [(2, 3, 4), (5, 4), (2, 5, 2)], False)
    yield case("dot_product_attention", [(3, 2), (2, 4, 2), (4, 3), (1, 4)], True)
    yield case("dot_product_attention_grad", [(2, 3, 2), (2, 3, 4), (5, 4), (2, 5, 2)], True)
    yield case("dot_product_attention_grad", [(3, 3), (3, 2), (4, 2), (4, 3), (3, 4)], False)
    yield case("conv_weight_grad", [(2, 4, 5), (2, 6, 3)], (3,), (2,), ((1, 2),), (1,), 2, False)
    yield case("conv_weight_grad", [(0, 2, 4), (0, 3, 3)], (2,), (1,), ((0, 0),), (1,), 1, False)
    yield case("check_labels", [[0, 2, 1]], 3)
    yield case("check_lengths", [[0, 2, 1]], 3)
    yield case("positions_like", [(2, 3)], np.dtype("int32"))
    yield case("conv", [(0, 2, 4), (3, 2, 2)], (1,), ((0, 0),), (1,), 1, False)


def _linalg():
    for shape in SQUARES:
        for name in ["det", "slogdet", "inv", "eig", "eigvals"]:
            yield case(name, [-invertible(shape)])
        for name in ["eigh", "eigvalsh"]:
            yield case(name, [positive_definite(shape)])
        for upper in [False, True]:
            yield case("cholesky", [positive_definite(shape)], upper)
    for singular in [[[1.0, 3.0], [-2.0, -6.0]], np.zeros((3, 3)), [[[0.0]], [[2.0]]]]:
        yield case("det", [singular])
    for shape in MATRICES:
        yield case("qr", [shape], "reduced")
        yield case("qr", [shape], "complete", smooth=shape[-2] <= shape[-1])
        yield case("svd", [shape], False)
        yield case("svd", [shape], True, smooth=shape[-2] == shape[-1])
        yield case("svdvals", [shape])
        yield case("pinv", [shape, 1e-6])
    yield case("pinv", [(2, 3, 2), [1e-6, 1e-5]])
    for left, right in [
        ((3, 3), (3, 2)), ((3, 3), (3,)), ((2, 2, 2), (2,)), ((2, 2, 2), (2, 2)),
        ((2, 2), (3, 2, 1)), ((2, 1, 2, 2), (2, 2, 3)), ((0, 0), (0,)), ((2, 2), (2, 0)),
    ]:  # fmt: skip
        yield case("solve", [invertible(left), right])


CASES = [
    *_elementwise(), *_reductions(), *_views(), *_arranging(), *_indexing(), *_searching(),
    *_products(), *_convolutions(), *_linalg(),
]  # fmt: skip
