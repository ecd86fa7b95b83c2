"""Shrinking an array of any rank by whole factors."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from strida import ops
from strida.chunked import labelled, lazy
from strida.chunked.jobs import TiledJob
from strida.core import shapes
from strida.core.dtypes import Array, Number, as_number
from strida.core.errors import ShapeError
from strida.core.layout import MOST_POOLED_AXES
from strida.core.pool_config import PoolConfig, sizes
from strida.core.rounding import ceil_div
from strida.core.spec import Shape, Spec
from strida.core.window import Geometry, Windows
from strida.functions.arranging import concat
from strida.functions.views import permute_dims
from strida.ops.pooling.attributes import Pooling
from strida.tensor.blocks import run_block
from strida.tensor.dispatch import emit
from strida.tensor.eager import composite
from strida.tensor.tensor import as_tensor

__all__ = ["downsample"]

REDUCERS = {"mean": "avg", "max": "max", "min": "min", "median": "median", "mode": "mode"}
MOST_AXES_IN_A_LAYOUT = MOST_POOLED_AXES + 2
REMEMBERED_SHAPES = 256


class _Library(NamedTuple):
    """How tensors, or the NumPy blocks of a larger array, are pooled and rearranged."""

    pool: Callable[[str, Sequence[Any], Pooling], Any]
    permute: Callable[..., Any]
    concat: Callable[..., Any]


_TENSORS = _Library(emit, permute_dims, concat)


class Downsampling(NamedTuple):
    reducer: str
    nodata: Number | None
    keeps_partial: bool

    def geometry(self, shape: Shape, factors: Shape) -> Geometry:
        windows = []
        for axis, (size, factor) in enumerate(zip(shape, factors, strict=True)):
            outputs = ceil_div(size, factor) if self.keeps_partial else size // factor
            if factor > 1 and not outputs:
                raise ShapeError(f"no block of {factor} cells fits axis {axis} of shape {shape}")
            windows.append(Windows(size, outputs, factor, factor))
        return Geometry(shape, tuple(range(len(shape))), tuple(windows))

    def pooling(self, window: Shape, layout: str) -> Pooling:
        config = PoolConfig(window, ceil_mode=self.keeps_partial, layout=layout)
        return Pooling(self.reducer, config, self.nodata)

    def job(self, x: Spec, factors: Shape) -> TiledJob:
        # One window, so that a type or a `nodata` that does not suit is refused now.
        window = (math.prod(map(min, x.shape, factors)) or 1,)
        ops.get(f"{self.reducer}_pool").infer([Spec(window, x.dtype)], self.pooling(window, "L"))
        return TiledJob(
            functools.partial(_of_block, self, factors), self.geometry(x.shape, factors), x
        )


def _of_block(how: Downsampling, factors: Shape, block: Array) -> Array:
    library = _Library(lambda *call: run_block(*call)[0], np.permute_dims, np.concat)
    result: Array = _reduced(library, how, block, factors)
    return result


def _reduced(library: _Library, how: Downsampling, x: Any, factors: Shape) -> Any:
    shrunk = [axis for axis, factor in enumerate(factors) if factor > 1]
    if len(shrunk) > MOST_POOLED_AXES:
        return _with_two_axes_joined(library, how, x, factors, *shrunk[:2])
    if not 1 <= x.ndim <= MOST_AXES_IN_A_LAYOUT:
        return _with_other_axes_joined(library, how, x, factors, shrunk)
    return library.pool(f"{how.reducer}_pool", [x], _as_pooling(how, factors))


@functools.lru_cache(REMEMBERED_SHAPES)
def _as_pooling(how: Downsampling, factors: Shape) -> Pooling:
    shrunk = [axis for axis, factor in enumerate(factors) if factor > 1]
    # A layout has room for only two unpooled axes. More get a window of one element.
    others = shapes.other_axes(shrunk, len(factors))
    spare = max(len(others) - 2, not shrunk)
    pooled = sorted([*shrunk, *others[:spare]])
    letters = {True: iter("DHW"), False: iter("NC")}
    layout = "".join(next(letters[axis in pooled]) for axis in range(len(factors)))
    return how.pooling(tuple(factors[axis] for axis in pooled), layout)


def _with_other_axes_joined(
    library: _Library, how: Downsampling, x: Any, factors: Shape, shrunk: list[int]
) -> Any:
    others = shapes.other_axes(shrunk, x.ndim)
    batch, moved = [x.shape[axis] for axis in others], library.permute(x, (*others, *shrunk))
    flat = moved.reshape(math.prod(batch), *moved.shape[len(others) :])
    y = _reduced(library, how, flat, (1, *(factors[axis] for axis in shrunk)))
    return library.permute(
        y.reshape((*batch, *y.shape[1:])), shapes.inverse_order((*others, *shrunk))
    )


def _with_two_axes_joined(
    library: _Library, how: Downsampling, x: Any, factors: Shape, first: int, second: int
) -> Any:
    """A mean of means would round twice, so the first axis's windows move into the second's."""
    whole, rest = divmod(x.shape[first], factors[first])
    parts, runs = [], [(0, whole, factors[first])]
    if how.keeps_partial:
        runs.append((whole * factors[first], 1, rest))
    for start, count, length in runs:
        if count and length:
            part = x[shapes.along(first, slice(start, start + count * length))]
            split = part.reshape(*x.shape[:first], count, length, *x.shape[first + 1 :])
            moved = library.permute(split, shapes.moved_order(split.ndim, first + 1, second + 1))
            shape = shapes.with_extent(
                shapes.with_extent(x.shape, first, count), second, x.shape[second] * length
            )
            joined = shapes.with_extent(
                shapes.with_extent(factors, first, 1), second, factors[second] * length
            )
            parts.append(_reduced(library, how, moved.reshape(shape), joined))
    return library.concat(parts, axis=first)


_job = functools.lru_cache(REMEMBERED_SHAPES)(Downsampling.job)


@composite
def downsample(
    x: Any,
    factors: int | Sequence[int] | Mapping[Hashable, int],
    method: str = "mean",
    *,
    nodata: Number | None = None,
    edge: str = "partial",
) -> Any:
    """Reduce each block of `factors` to its mean, max, min, median or mode, in x's type.

    An incomplete last block is reduced as far as it goes, or with `edge="trim"` dropped. `factors`
    is one int for all axes, one for each, or for an xarray `DataArray` a dict by their names.
    """
    if labelled.is_labelled(x):
        named = labelled.by_axis(x, factors)
        data = downsample(x.data, named, method, nodata=nodata, edge=edge)
        return labelled.coarsened(
            x, np.asarray(data) if isinstance(x.data, np.ndarray) else data, named
        )
    shapes.one_of(method, tuple(REDUCERS), "method")
    shapes.one_of(edge, ("partial", "trim"), "edge")
    how = Downsampling(
        REDUCERS[method], None if nodata is None else as_number(nodata, "nodata"), edge == "partial"
    )
    x, each = x if lazy.is_lazy(x) else as_tensor(x), sizes(factors, "factors")
    each = each if isinstance(each, tuple) else (each,) * x.ndim
    if len(each) != x.ndim:
        raise ShapeError(f"factors {factors} must have one int for each axis of shape {x.shape}")
    job = _job(how, lazy.spec_of(x), each)
    if lazy.is_lazy(x):
        return lazy.run_lazily(job, [x], x)[0]
    if not x.size:
        return x.reshape(job.shape).copy()
    return _reduced(_TENSORS, how, x, each)
