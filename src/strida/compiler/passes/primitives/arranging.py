"""Rewrites the operators that move elements into views, concatenations and selections."""

import numpy as np

from strida.compiler.ir import Builder, Value, constant, number
from strida.compiler.passes.primitives.building import Expander, index_type, widened
from strida.core import shapes
from strida.core.dims import has_dims, is_surely_same, larger, smaller
from strida.core.dtypes import BOOL, INT64
from strida.core.spec import Spec
from strida.ops.arranging import tiling
from strida.ops.attributes import (
    AlongAxis,
    Attributes,
    BasicIndex,
    ExtentValue,
    GatherKey,
    Permutation,
    Positions,
    Repeats,
    ScatterKey,
    Shifts,
    TileCounts,
    Triangle,
)
from strida.ops.views import permutation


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


def _triangle(keeps: str) -> Expander:
    def rule(b: Builder, result: Spec, attributes: Triangle, x: Value) -> Value:
        rows, columns = x.shape[-2:]
        dtype = index_type(rows + columns)
        row, column = (
            b.add("positions", attributes=Positions(s, dtype)) for s in ((rows, 1), (columns,))
        )
        diagonal = b.number(larger(-rows, smaller(attributes.k, columns)), dtype)
        # Both sides have the whole shape, so that they join the loop that uses them.
        offset = b.add("subtract", b.broadcast(column, x.shape), row)
        return b.add("where", b.add(keeps, offset, diagonal), x, number(0, x.dtype))

    return rule


def _index(b: Builder, result: Spec, attributes: BasicIndex, x: Value) -> Value | None:
    keeps_order = all(
        not isinstance(entry, slice) or (entry.step or 1) > 0 for entry in attributes.key
    )
    return x if keeps_order and is_surely_same(result.size, x.spec.size) else None


def _scatter(
    b: Builder, result: Spec, attributes: GatherKey, x: Value, values: Value, *indices: Value
) -> Value:
    typed = [b.cast(each, result.dtype) for each in (x, values)]
    return b.add("scatter", *typed, *indices, attributes=attributes)


def _scatter_add(
    b: Builder, result: Spec, attributes: ScatterKey, values: Value, *indices: Value
) -> Value:
    values = b.cast(values, INT64) if values.dtype == BOOL else widened(b, values)
    return b.add("scatter_add", values, *indices, attributes=attributes)


def _unchanged(b: Builder, result: Spec, _: Attributes, x: Value) -> Value:
    """For an operator that changes only the shape or the type."""
    return x


def _permute_dims(b: Builder, result: Spec, attributes: Permutation, x: Value) -> Value:
    axes = permutation(attributes.axes, result.ndim)
    return b.add("permute_dims", x, attributes=Permutation(axes))


def _extent(b: Builder, result: Spec, attributes: ExtentValue) -> Value | None:
    is_known = not has_dims(attributes)
    return constant(np.array(attributes.value).astype(result.dtype)) if is_known else None


def _positions_like(b: Builder, result: Spec, _: Attributes, x: Value) -> Value:
    return b.add("positions", attributes=Positions(*result))


RULES: dict[str, Expander] = {
    **dict.fromkeys(["astype", "expand_dims", "reshape", "squeeze", "stop_gradient"], _unchanged),
    "concat": _concat,
    "extent": _extent,
    "index": _index,
    "permute_dims": _permute_dims,
    "positions_like": _positions_like,
    "repeat": _repeat,
    "roll": _roll,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "stack": _stack,
    "tile": _tile,
    "tril": _triangle("less_equal"),
    "triu": _triangle("greater_equal"),
}
