"""Rewrites every reduction into sums, products, maxima and minima."""

import math
from collections.abc import Callable

import numpy as np

from strida.compiler.ir import Builder, Value
from strida.compiler.passes.primitives.building import Expander, filled, index_type, widened
from strida.core import dtypes, shapes
from strida.core.dtypes import BOOL
from strida.core.spec import Spec
from strida.ops.attributes import Axes, Positions, Reduce, TypedReduce, Variance
from strida.ops.reductions import axes_to_reduce, freedom

UINT8 = np.dtype("uint8")


def _axes(x: Value, axis: Axes) -> tuple[int, ...]:
    return tuple(sorted(axes_to_reduce(axis, len(x.shape))))


def _count(x: Value, axis: Axes) -> int:
    return math.prod([x.shape[n] for n in _axes(x, axis)])


def reduce(b: Builder, op: str, x: Value, axis: Axes, identity: float = 0) -> Value:
    """A sum, product, maximum or minimum that keeps its axes. Of nothing, it is the identity."""
    axes = _axes(x, axis)
    count = math.prod([x.shape[n] for n in axes])
    if count == 0:
        return filled(b, identity, Spec(shapes.reduced_shape(x.shape, axes, True), x.dtype))
    attributes = TypedReduce(axes, x.dtype, True) if op in ("sum", "prod") else Reduce(axes, True)
    return x if count == 1 else b.add(op, x, attributes=attributes)


def _arithmetic(op: str) -> Callable[..., Value]:
    def rule(b: Builder, result: Spec, attributes: TypedReduce, x: Value) -> Value:
        axis = attributes.axis
        if result.dtype == BOOL:
            return _truth("max" if op == "sum" else "min")(b, result, Reduce(axis), x)
        return reduce(b, op, widened(b, b.cast(x, result.dtype)), axis, int(op == "prod"))

    return rule


def _extreme(op: str) -> Expander:
    def rule(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
        axis = attributes.axis
        return reduce(b, op, b.cast(x, UINT8) if x.dtype == BOOL else x, axis)

    return rule


def _truth(op: str) -> Callable[..., Value]:
    def rule(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
        axis = attributes.axis
        return reduce(b, op, b.cast(b.cast(x, BOOL), UINT8), axis, int(op == "min"))

    return rule


def _count_nonzero(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
    axis = attributes.axis
    return reduce(b, "sum", b.cast(b.cast(x, BOOL), index_type(_count(x, axis))), axis)


def _average(b: Builder, x: Value, axis: Axes, divisor: float) -> Value:
    return b.add("divide", reduce(b, "sum", x, axis), b.number(divisor, x.dtype))


def _mean(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
    axis = attributes.axis
    return _average(b, b.cast(x, dtypes.accumulator(result.dtype)), axis, _count(x, axis))


def _var(b: Builder, result: Spec, attributes: Variance, x: Value) -> Value:
    axis, correction = attributes.axis, attributes.correction
    x = b.cast(x, dtypes.accumulator(result.dtype))
    deviations = b.add("subtract", x, _mean(b, result, Reduce(axis), x))
    squares = b.add("multiply", deviations, deviations)
    return _average(b, squares, axis, freedom(_count(x, axis), correction))


def _position(op: str) -> Expander:
    """The lowest position that holds the extreme, or a NaN."""

    def rule(b: Builder, result: Spec, attributes: Reduce, x: Value) -> Value:
        axis = attributes.axis
        axes, count = _axes(x, axis), _count(x, axis)
        x = b.cast(x, UINT8) if x.dtype == BOOL else x
        wins = b.add("logical_or", b.add("equal", x, reduce(b, op, x, axis)), b.add("isnan", x))
        spanned = tuple(size if n in axes else 1 for n, size in enumerate(x.shape))
        places = b.add("positions", attributes=Positions(spanned, index_type(count)))
        return reduce(b, "min", b.add("where", wins, places, b.number(count, places.dtype)), axis)

    return rule


def dot(b: Builder, x: Value, y: Value, axis: int) -> Value:
    return reduce(b, "sum", b.add("multiply", widened(b, x), widened(b, y)), axis)


RULES: dict[str, Expander] = {
    "all": _truth("min"),
    "any": _truth("max"),
    "argmax": _position("max"),
    "argmin": _position("min"),
    "count_nonzero": _count_nonzero,
    "max": _extreme("max"),
    "mean": _mean,
    "min": _extreme("min"),
    "prod": _arithmetic("prod"),
    "std": lambda b, *arguments: b.add("sqrt", _var(b, *arguments)),
    "sum": _arithmetic("sum"),
    "var": _var,
}
