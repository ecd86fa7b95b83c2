"""Reductions over axes. Their results keep the input's type."""

import math
from collections.abc import Callable, Sequence

import numpy as np

import strida as sd
from strida.core import dtypes, shapes
from strida.functions.types import cast, floating
from strida.nn.statistics import p_norm
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import filled, ints, number
from strida.tensor.tensor import Tensor

Axes = tuple[int, ...]


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return x.sum(axes, keepdims=True)


def _extreme(x: Tensor, axes: Axes, is_max: bool) -> Tensor:
    """The maximum or minimum. That of no elements is the type's lowest or highest value."""
    if math.prod([x.shape[axis] for axis in axes]):
        return (sd.max if is_max else sd.min)(x, axes, keepdims=True)
    limits: tuple[float, float] = (False, True) if x.dtype == dtypes.BOOL else (-math.inf, math.inf)
    if x.dtype.kind in "iu":
        limits = np.iinfo(x.dtype).min, np.iinfo(x.dtype).max
    return filled(limits[not is_max], shapes.reduced_shape(x.shape, axes, True), x.dtype)


def _log_of_powers(shifted: Tensor, axes: Axes) -> Tensor:
    """log(sum(exp(shifted))) where the largest is zero. Adding its 1 would swallow tiny terms."""
    ones = cast(shifted == 0, shifted.dtype)
    rest = (sd.exp(shifted) - ones).sum(axes, keepdims=True)
    return sd.log1p(rest + (ones.sum(axes, keepdims=True) - 1))


def _log_sum_exp(x: Tensor, axes: Axes) -> Tensor:
    largest = sd.stop_gradient(_extreme(x := floating(x), axes, is_max=True))
    is_finite = sd.isfinite(largest)
    logs = _log_of_powers(sd.where(is_finite, x - largest, 0), axes)
    return sd.where(is_finite, logs + largest, largest)


REDUCTIONS: dict[str, Callable[[Tensor, Axes], Tensor]] = {
    "ReduceL1": lambda x, axes: _sum(abs(x), axes),
    "ReduceL2": lambda x, axes: p_norm(floating(x), axes, 2),
    "ReduceLogSum": lambda x, axes: sd.log(_sum(floating(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": lambda x, axes: _extreme(x, axes, is_max=True),
    "ReduceMean": lambda x, axes: x.mean(axes, keepdims=True),
    "ReduceMin": lambda x, axes: _extreme(x, axes, is_max=False),
    "ReduceProd": lambda x, axes: x.prod(axes, keepdims=True),
    "ReduceSum": _sum,
    "ReduceSumSquare": lambda x, axes: _sum(x * x, axes),
}


def _define(name: str) -> None:
    @operator(name)
    def reduce(
        x: Tensor,
        axes: Tensor | Sequence[int] | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> Tensor:
        given = [] if axes is None else ints(axes)
        every = () if noop_with_empty_axes else range(x.ndim)
        reduced = tuple(sorted({shapes.as_axis(axis, x.ndim) for axis in given or every}))
        result = cast(REDUCTIONS[name](x, reduced), x.dtype)
        return result if keepdims else sd.squeeze(result, reduced)


for _name in REDUCTIONS:
    _define(_name)


def _arg_reduction(find: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def position(
        x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
    ) -> Tensor:
        if not select_last_index:
            return find(x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - find(sd.flip(x, axis=axis), axis, keepdims=bool(keepdims))

    return position


def _cumulative(accumulate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def running(x: Tensor, axis: Tensor, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
        chosen = shapes.as_axis(number(axis), x.ndim)
        x = sd.flip(x, axis=chosen) if reverse else x
        totals = accumulate(x, axis=chosen, dtype=x.dtype, include_initial=bool(exclusive))
        totals = totals[shapes.along(chosen, slice(x.shape[chosen]))]
        return sd.flip(totals, axis=chosen) if reverse else totals

    return running


@operator("LogCumSumExp")
def running_log_sum_exp(x: Tensor, *, axis: int = 0) -> Tensor:
    """A prefix is `largest + log1p(rest)`. Prefixes are joined in steps that double."""
    wide = sd.moveaxis(floating(x), axis, 0)
    largest = sd.stop_gradient(wide)
    rest = sd.expm1(sd.where(sd.isfinite(wide), wide - largest, 0))  # Zero, with x's gradient.
    step = 1
    while step < wide.shape[0]:
        earlier, current = largest[:-step], largest[step:]
        ratio = sd.exp(sd.where(earlier == current, 0, -abs(earlier - current)))
        major = sd.where(earlier > current, rest[:-step], rest[step:])
        minor = sd.where(earlier > current, rest[step:], rest[:-step])
        rest = sd.concat([rest[:step], major + (1 + minor) * ratio])
        largest, step = sd.concat([largest[:step], sd.maximum(earlier, current)]), 2 * step
    return cast(sd.moveaxis(largest + sd.log1p(rest), 0, axis), x.dtype)


operator("ArgMax")(_arg_reduction(sd.argmax))
operator("ArgMin")(_arg_reduction(sd.argmin))
operator("CumSum")(_cumulative(sd.cumulative_sum))
operator("CumProd")(_cumulative(sd.cumulative_prod))
