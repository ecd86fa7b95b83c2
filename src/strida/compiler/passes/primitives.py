"""Rewrites operators into the few that have kernels, in one form each.

After it, the operands of an elementwise node have the types that it computes in, a fold keeps its
axes at extent 1, and options are tuples of axes that are not negative.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from strida.compiler.ir import Builder, Function, Node, Value, number, rewritten
from strida.core import dtypes, shapes
from strida.core.dtypes import BOOL, INT64
from strida.core.spec import Shape, Spec
from strida.ops import elementwise, traits
from strida.ops.arranging import tiling
from strida.ops.attributes import (
    AlongAxis,
    Attributes,
    Axes,
    BasicIndex,
    Permutation,
    Positions,
    Reduce,
    Repeats,
    ScatterKey,
    Shifts,
    TileCounts,
    Triangle,
    TypedReduce,
    Variance,
)
from strida.ops.convolution import WEIGHT_GRADIENT, Convolution, WeightGradient
from strida.ops.products import as_matrices
from strida.ops.reductions import folded_axes, freedom
from strida.ops.views import permutation

UINT8, INT32 = np.dtype("uint8"), np.dtype("int32")
HIGHEST_MULTIPLIED_POWER = 8
MOST_REPEATED_CHANNELS = 4
FEWEST_GEMV_COLUMNS, MOST_GEMV_ROWS_PER_COLUMN = 8, 64


def expand_to_primitives(function: Function) -> Function:
    return rewritten(function, _expand)


def _expand(b: Builder, node: Node) -> list[Value] | None:
    for value in (*node.inputs, *node.outputs):
        if value.dtype.kind == "c":  # No kernel takes these, so NumPy gets the node as it is.
            return None
    if node.op in traits.ELEMENTWISE:
        return _elementwise(b, node)
    if node.op not in RULES:
        return None
    result = node.outputs[0].spec
    if not result.size:
        return [_filled(b, 0, result)]
    made = RULES[node.op](b, result, node.attributes, *node.inputs)
    return None if made is None else [b.reshape(b.cast(made, result.dtype), result.shape)]


def _filled(b: Builder, value: Any, spec: Spec) -> Value:
    return b.broadcast(number(value, spec.dtype), spec.shape)


def _widened(b: Builder, x: Value) -> Value:
    return b.cast(x, dtypes.accumulator(x.dtype))


def _elementwise(b: Builder, node: Node) -> list[Value] | None:
    if node.op == "where" and node.inputs[1] is node.inputs[2]:  # It was there for the gradient.
        return [b.broadcast(node.inputs[1], node.outputs[0].shape)]
    given = tuple([value.dtype for value in node.inputs])
    types = elementwise.operand_types(node.op, *given)
    if types == given and node.op not in ("pow", "squared_difference"):
        return None
    inputs, result = list(map(b.cast, node.inputs, types)), node.outputs[0]
    if node.op == "squared_difference":
        difference = b.add("subtract", *inputs)
        return [b.add("multiply", difference, difference)]
    exponent = node.inputs[-1].data
    if node.op == "pow" and exponent is not None and not exponent.shape:
        power = _power(b, inputs[0], float(exponent))
        if power is not None:
            return [b.cast(power, result.dtype)]
    return [b.add(node.op, *inputs)]


def _power(b: Builder, x: Value, p: float) -> Value | None:
    is_float = dtypes.is_float(x.dtype)
    if p == 0.5:
        return b.add("sqrt", x)
    if p == -1 and is_float:
        return b.add("reciprocal", x)
    if p not in range(1, HIGHEST_MULTIPLIED_POWER + 1):
        return None
    result = base = _widened(b, x)
    for bit in f"{int(p):b}"[1:]:
        result = b.add("multiply", result, result)
        result = b.add("multiply", result, base) if bit == "1" else result
    return result


# Folds


def _axes(x: Value, axis: Axes) -> tuple[int, ...]:
    return tuple(sorted(folded_axes(axis, len(x.shape))))


def _count(x: Value, axis: Axes) -> int:
    return math.prod([x.shape[n] for n in _axes(x, axis)])


def _fold(b: Builder, op: str, x: Value, axis: Axes, identity: float = 0) -> Value:
    axes = _axes(x, axis)
    count = math.prod([x.shape[n] for n in axes])
    if count == 0:
        return _filled(b, identity, Spec(shapes.reduced_shape(x.shape, axes, True), x.dtype))
    attributes = TypedReduce(axes, x.dtype, True) if op in ("sum", "prod") else Reduce(axes, True)
    return x if count == 1 else b.add(op, x, attributes=attributes)


def _arithmetic(op: str) -> Callable[..., Value]:
    def rule(b: Builder, result: Spec, attributes: TypedReduce, x: Value) -> Value:
        axis = attributes.axis
        if result.dtype == BOOL:
            return _truth("max" if op == "sum" else "min")(b, result, Reduce(axis), x)
        return _fold(b, op, _widened(b, b.cast(x, result.dtype)), axis, int(op == "prod"))

    return rule


def _extreme(op: str) -> Callable[..., Value]:
    def rule(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
        axis = attributes.axis
        return _fold(b, op, b.cast(x, UINT8) if x.dtype == BOOL else x, axis)

    return rule


def _truth(op: str) -> Callable[..., Value]:
    def rule(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
        axis = attributes.axis
        return _fold(b, op, b.cast(b.cast(x, BOOL), UINT8), axis, int(op == "min"))

    return rule


def _count_nonzero(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
    axis = attributes.axis
    return _fold(b, "sum", b.cast(b.cast(x, BOOL), _index_type(_count(x, axis))), axis)


def _average(b: Builder, x: Value, axis: Axes, divisor: float) -> Value:
    return b.add("divide", _fold(b, "sum", x, axis), number(divisor, x.dtype))


def _mean(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
    axis = attributes.axis
    return _average(b, b.cast(x, dtypes.accumulator(result.dtype)), axis, _count(x, axis))


def _var(b: Builder, result: Spec, attributes: Variance, x: Value) -> Value:
    axis, correction = attributes.axis, attributes.correction
    x = b.cast(x, dtypes.accumulator(result.dtype))
    deviations = b.add("subtract", x, _mean(b, result, Reduce(axis), x))
    squares = b.add("multiply", deviations, deviations)
    return _average(b, squares, axis, freedom(_count(x, axis), correction))


def _index_type(count: int) -> dtypes.DType:
    return INT32 if count < 2**31 else INT64


def _position(op: str) -> Callable[..., Value]:
    """The lowest position that holds the extreme, or a NaN."""

    def rule(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
        axis = attributes.axis
        axes, count = _axes(x, axis), _count(x, axis)
        x = b.cast(x, UINT8) if x.dtype == BOOL else x
        wins = b.add("logical_or", b.add("equal", x, _fold(b, op, x, axis)), b.add("isnan", x))
        spanned = tuple(size if n in axes else 1 for n, size in enumerate(x.shape))
        places = b.add("positions", attributes=Positions(spanned, _index_type(count)))
        return _fold(b, "min", b.add("where", wins, places, number(count, places.dtype)), axis)

    return rule


# Products


def _dot(b: Builder, x: Value, y: Value, axis: int) -> Value:
    return _fold(b, "sum", b.add("multiply", _widened(b, x), _widened(b, y)), axis)


def _vecdot(b: Builder, result: Spec, _: Attributes, x: Value, y: Value) -> Value | None:
    if result.dtype == BOOL:
        return None
    return _dot(b, b.cast(x, result.dtype), b.cast(y, result.dtype), -1)


def _matmul(b: Builder, result: Spec, _: Attributes, x: Value, y: Value) -> Value | None:
    left, right = as_matrices(x.shape, y.shape)
    if not left[-1]:
        return _filled(b, 0, result)
    dtype = _index_type(left[-1]) if result.dtype == BOOL else result.dtype
    return b.add("matmul", b.reshape(b.cast(x, dtype), left), b.reshape(b.cast(y, dtype), right))


def reduce_vector_products(function: Function) -> Function:
    """A product with a vector reads each element once, so it is a fold."""
    return rewritten(function, _vector_product)


def use_gemv_for_constants(function: Function) -> Function:
    """As `reduce_vector_products`, for a device whose GEMV is faster on a packed constant."""
    return rewritten(function, _gemv)


def _gemv(b: Builder, node: Node) -> list[Value] | None:
    if node.op != "matmul":
        return None
    (x, y), (result,) = node.inputs, node.outputs
    if len(x.shape) <= 4 and _is_worth_packing(y, y.shape):
        return None
    if y.shape[1:] == (1,) and _is_worth_packing(x, x.shape[::-1]):
        row, weights = (
            b.reshape(y, y.shape[::-1]),
            b.add("permute_dims", x, attributes=Permutation((1, 0))),
        )
        return [b.reshape(b.add("matmul", row, weights), result.shape)]
    return _vector_product(b, node)


def _is_worth_packing(matrix: Value, shape: Shape) -> bool:
    """A GEMV's lanes and threads lie across the columns, so it needs enough of them."""
    if matrix.data is None or len(shape) != 2 or dtypes.is_half(matrix.dtype):
        return False
    depth, columns = shape
    return columns >= FEWEST_GEMV_COLUMNS and depth <= MOST_GEMV_ROWS_PER_COLUMN * columns


def _vector_product(b: Builder, node: Node) -> list[Value] | None:
    if node.op != "matmul" or node.outputs[0].dtype.kind == "c":
        return None
    (x, y), (result,) = node.inputs, node.outputs
    left, right = x.shape, y.shape
    if right[-1] == 1:
        total = _dot(b, x, b.reshape(y, (*right[:-2], 1, right[-2])), -1)
    elif left[-2] == 1 and (len(right) > 2 or x.spec.size == left[-1]):
        total = _dot(b, b.reshape(x, (*left[:-2], left[-1], 1)), y, -2)
    else:
        return None
    return [b.reshape(b.cast(total, result.dtype), result.shape)]


def _depthwise(
    b: Builder, x: Value, w: Shape, convolution: Convolution
) -> tuple[Value, Convolution]:
    """Repeat each channel if it has only a few results, which would leave most lanes empty."""
    batch, channels, *sizes = x.shape
    repeats = w[0] // channels
    if not (convolution.groups == channels > 1 and 1 < repeats <= MOST_REPEATED_CHANNELS):
        return x, convolution
    apart = b.reshape(x, (batch, channels, 1, *sizes))
    spread = b.broadcast(apart, (batch, channels, repeats, *sizes))
    return b.reshape(spread, (batch, w[0], *sizes)), convolution._replace(groups=w[0])


def _conv(b: Builder, result: Spec, attributes: Convolution, x: Value, w: Value) -> Value:
    if not x.spec.size:
        return _filled(b, 0, result)
    x, convolution = _depthwise(b, x, w.shape, attributes)
    return b.add("conv", _widened(b, x), _widened(b, w), attributes=convolution)


def _conv_weight_grad(
    b: Builder, result: Spec, attributes: WeightGradient, x: Value, dy: Value
) -> Value:
    if not x.spec.size:
        return _filled(b, 0, result)
    x, convolution = _depthwise(b, x, result.shape, attributes.convolution)
    attributes = attributes._replace(groups=convolution.groups)
    return b.add(WEIGHT_GRADIENT, _widened(b, x), _widened(b, dy), attributes=attributes)


# Arrangements


def _concat(b: Builder, result: Spec, attributes: AlongAxis, *parts: Value) -> Value:
    typed = [b.cast(part, result.dtype) for part in parts]
    return b.add("concat", *typed, attributes=AlongAxis(attributes.axis % result.ndim))


def _stack(b: Builder, result: Spec, attributes: AlongAxis, *parts: Value) -> Value:
    shape = shapes.with_extent(result.shape, attributes.axis % result.ndim, 1)
    return _concat(b, result, attributes, *(b.reshape(part, shape) for part in parts))


def _tile(b: Builder, result: Spec, attributes: TileCounts, x: Value) -> Value:
    pairs = tiling(x.shape, attributes.counts)
    return b.broadcast(b.reshape(x, tuple(s if n % 2 else 1 for n, s in enumerate(pairs))), pairs)


def _repeat(b: Builder, result: Spec, attributes: Repeats, x: Value) -> Value:
    after = attributes.axis % result.ndim + 1
    before, rest = x.shape[:after], x.shape[after:]
    return b.broadcast(b.reshape(x, (*before, 1, *rest)), (*before, attributes.repeats, *rest))


def _roll(b: Builder, result: Spec, attributes: Shifts, x: Value) -> Value:
    axes = [axis % result.ndim for axis in attributes.axes]
    for shift, axis in zip(attributes.shifts, axes, strict=True):
        cut = -shift % x.shape[axis]
        keys = [shapes.along(axis, part) for part in (slice(cut, None), slice(cut))]
        parts = [b.add("index", x, attributes=BasicIndex(key)) for key in keys]
        x = b.add("concat", *parts, attributes=AlongAxis(axis))
    return x


def _triangle(keeps: str) -> Callable[..., Value]:
    def rule(b: Builder, result: Spec, attributes: Triangle, x: Value) -> Value:
        rows, columns = x.shape[-2:]
        dtype = _index_type(rows + columns)
        row, column = (
            b.add("positions", attributes=Positions(s, dtype)) for s in ((rows, 1), (columns,))
        )
        diagonal = number(max(-rows, min(attributes.k, columns)), dtype)
        # Both sides have the whole shape, so that they join the loop that uses them.
        offset = b.add("subtract", b.broadcast(column, x.shape), row)
        return b.add("where", b.add(keeps, offset, diagonal), x, number(0, x.dtype))

    return rule


def _index(b: Builder, result: Spec, attributes: BasicIndex, x: Value) -> Value | None:
    keeps_order = all(
        not isinstance(entry, slice) or (entry.step or 1) > 0 for entry in attributes.key
    )
    return x if keeps_order and result.size == x.spec.size else None


def _scatter_add(
    b: Builder, result: Spec, attributes: ScatterKey, values: Value, *indices: Value
) -> Value:
    values = b.cast(values, INT64) if values.dtype == BOOL else _widened(b, values)
    return b.add("scatter_add", values, *indices, attributes=attributes)


def _unchanged(b: Builder, result: Spec, _: Attributes, x: Value) -> Value:
    """Every rule's value is then given the result's shape and type."""
    return x


RULES: dict[str, Callable[..., Value | None]] = {
    **dict.fromkeys(["astype", "expand_dims", "reshape", "squeeze", "stop_gradient"], _unchanged),
    "all": _truth("min"),
    "any": _truth("max"),
    "argmax": _position("max"),
    "argmin": _position("min"),
    "concat": _concat,
    "conv": _conv,
    WEIGHT_GRADIENT: _conv_weight_grad,
    "count_nonzero": _count_nonzero,
    "index": _index,
    "matmul": _matmul,
    "max": _extreme("max"),
    "mean": _mean,
    "min": _extreme("min"),
    "permute_dims": lambda b, result, attributes, x: b.add(
        "permute_dims", x, attributes=Permutation(permutation(attributes.axes, result.ndim))
    ),
    "positions_like": lambda b, result, _, x: b.add("positions", attributes=Positions(*result)),
    "prod": _arithmetic("prod"),
    "repeat": _repeat,
    "roll": _roll,
    "scatter_add": _scatter_add,
    "stack": _stack,
    "std": lambda b, *arguments: b.add("sqrt", _var(b, *arguments)),
    "sum": _arithmetic("sum"),
    "tile": _tile,
    "tril": _triangle("less_equal"),
    "triu": _triangle("greater_equal"),
    "var": _var,
    "vecdot": _vecdot,
}
