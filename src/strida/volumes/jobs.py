"""Jobs that wrap the pooling jobs for what files bring: alpha, missing values and many axes."""

import itertools
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from strida.chunked.jobs import Box, Job, Run, Span, TiledJob, pooling_job, shape_of
from strida.core.dtypes import Array, Number
from strida.core.errors import ShapeError
from strida.core.spec import Shape, Spec
from strida.core.window import Geometry, Windows
from strida.ops.pooling.attributes import Pooling
from strida.volumes.description import Description

T = TypeVar("T")

# The ratio of two means is off by far less, and a ratio of integers is this near only to a tie.
TIE_DIGITS = 9


def copy_job(spec: Spec) -> Job:
    return TiledJob(np.asarray, Geometry(spec.shape, (), ()), spec)


class _Wrapper(Job):
    def __init__(self, inner: Job) -> None:
        super().__init__(inner.geometry, inner.results)
        self.inner, self.whole_axes = inner, inner.whole_axes


class _AlphaWeighted(_Wrapper):
    """A mean in which each pixel's colour counts by its alpha, so hidden ones add nothing."""

    def __init__(self, mean: Job, of_floats: Job, description: Description) -> None:
        super().__init__(mean)
        assert description.colour is not None and description.sample_axis is not None
        self.of_floats, self.nodata = of_floats, description.nodata
        before, alpha = (slice(None),) * description.sample_axis, description.colour.alpha or 0
        self.colours = *before, slice(description.colour.samples)
        self.alpha = *before, slice(alpha, alpha + 1)
        self.whole_axes = (*mean.whole_axes, description.sample_axis)

    def compute(self, box: Box, *blocks: Array) -> tuple[Array, ...]:
        (x,), (y,) = blocks, self.inner.compute(box, *blocks)
        if x[self.alpha].min() == x[self.alpha].max():
            return (y,)
        colours, weights = x[self.colours], x[self.alpha].astype(np.float64)
        if self.nodata is not None:
            weights = weights * ((colours != self.nodata) & (colours == colours))
        weighted = np.multiply(colours, weights, out=np.zeros(colours.shape), where=weights != 0)
        (total,), (weight,) = (self.of_floats.compute(box, each) for each in (weighted, weights))
        mean = np.divide(total, weight, out=y[self.colours].astype(np.float64), where=weight > 0)
        mean = (np.rint(mean.round(TIE_DIGITS)) if y.dtype.kind in "iu" else mean).astype(y.dtype)
        np.copyto(y[self.colours], mean, where=True if self.nodata is None else mean != self.nodata)
        return (y,)


def has_plain_alpha(description: Description) -> bool:
    colour = description.colour
    if colour is None or colour.alpha is None or description.sample_axis is None:
        return False
    return not colour.is_premultiplied


def weighted_by_alpha(mean: Job, of_floats: Job, description: Description) -> Job:
    """`of_floats` is the same mean for float64, with no missing value."""
    windows = mean.windows[description.sample_axis or 0]
    return (
        mean
        if windows.extent * windows.stride > 1
        else _AlphaWeighted(mean, of_floats, description)
    )


class Remarked(_Wrapper):
    """A sum or a norm, which could equal the missing value, so its empty windows get another."""

    def __init__(self, inner: Job, maximum: Job, nodata: Number, mark: Number) -> None:
        super().__init__(inner)
        self.maximum, self.nodata, self.mark = maximum, nodata, mark

    def compute(self, box: Box, *blocks: Array) -> tuple[Array, ...]:
        (y,), (largest,) = self.inner.compute(box, *blocks), self.maximum.compute(box, *blocks)
        y[largest == self.nodata] = self.mark
        return (y,)


def looped_pooling(
    run: Run, axes: Sequence[int], operator: str, inputs: Sequence[Spec], pooling: Pooling
) -> Job:
    """Pooling of arrays that have these axes beyond those of its layout."""
    if not axes:
        return pooling_job(run, operator, inputs, pooling)
    x, *others = inputs
    for dy in others:
        if dy.ndim != x.ndim or any(dy.shape[n] != x.shape[n] for n in axes):
            raise ShapeError(f"dy has shape {dy.shape}, which does not suit {x.shape}")
    inner = [Spec(tuple(np.delete(each.shape, axes).tolist()), each.dtype) for each in inputs]
    return _Looped(pooling_job(run, operator, inner, pooling), {n: x.shape[n] for n in axes})


class _Looped(Job):
    """Runs a job once for each place along some axes, which its own arrays lack."""

    def __init__(self, inner: Job, sizes: dict[int, int]) -> None:
        self.inner, self.sizes = inner, sizes
        self.kept = [n for n in range(len(inner.shape) + len(sizes)) if n not in sizes]
        pooled = tuple(self.kept[axis] for axis in inner.geometry.axes)
        windows: tuple[Windows, ...] = inner.geometry.windows
        geometry = Geometry(self._extended(inner.geometry.input_shape), pooled, windows)
        super().__init__(geometry, [Spec(self._extended(y.shape), y.dtype) for y in inner.results])
        self.whole_axes = tuple(self.kept[axis] for axis in inner.whole_axes)

    def _extended(self, shape: Shape) -> Shape:
        sizes = dict(zip(self.kept, shape, strict=True)) | self.sizes
        return tuple(sizes[axis] for axis in sorted(sizes))

    def read_among(self, inputs: list[T]) -> list[T]:
        return self.inner.read_among(inputs)

    def reads(self, axis: int, span: Span) -> list[Span]:
        if axis in self.sizes:
            return [span] * len(self.inner.reads(0, (0, 1)))
        return self.inner.reads(self.kept.index(axis), span)

    def step(self, axis: int) -> int:
        return 1 if axis in self.sizes else self.inner.step(self.kept.index(axis))

    def compute(self, box: Box, *blocks: Array) -> tuple[Array, ...]:
        shape, own = shape_of(box), tuple(box[axis] for axis in self.kept)
        results = tuple(np.empty(shape, y.dtype) for y in self.results)
        places: list[Sequence[int | slice]] = [
            range(size) if axis in self.sizes else [slice(None)] for axis, size in enumerate(shape)
        ]
        for key in itertools.product(*places):
            parts = self.inner.compute(own, *(block[key] for block in blocks))
            for result, part in zip(results, parts, strict=True):
                result[key] = part
        return results
