"""What each block of a result reads, and how it is computed from that.

A *span* is a start and a stop along one axis, and a *box* has a span for each axis. Jobs are small
and can be pickled, since they travel to workers.
"""

import functools
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from strida import ops
from strida.core.dtypes import Array
from strida.core.pool_config import PoolConfig
from strida.core.rounding import ceil_div
from strida.core.spec import Shape, Spec
from strida.core.window import Geometry, Windows
from strida.ops.pooling.attributes import Pooling, position_of_dy

T = TypeVar("T")
Span: TypeAlias = tuple[int, int]
Box: TypeAlias = tuple[Span, ...]
# Runs an operator on NumPy arrays, in the calling thread.
Run: TypeAlias = Callable[[str, Sequence[Array], Pooling], tuple[Array, ...]]


def key_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The slices that select a box, from the whole array or from a block that holds `within`."""
    if within is None:
        return tuple(itertools.starmap(slice, box))
    return tuple(
        [slice(a - origin, b - origin) for (a, b), (origin, _) in zip(box, within, strict=True)]
    )


def shape_of(box: Box) -> Shape:
    return tuple([stop - start for start, stop in box])


def _reach(windows: Windows, outputs: Span) -> Span:
    """From the first tap of these windows to past their last, real or not."""
    start = outputs[0] * windows.stride - windows.before
    return start, start + (outputs[1] - 1 - outputs[0]) * windows.stride + windows.extent


def elements_under(windows: Windows, outputs: Span) -> Span:
    """The span of the input that these windows read."""
    if windows.adaptive or outputs[0] == outputs[1]:
        return 0, windows.size
    start, stop = _reach(windows, outputs)
    return max(start, 0), min(stop, windows.size)


def windows_over(windows: Windows, elements: Span) -> Span:
    """The span of the windows that touch these elements.

    If none does, as between windows or after the last, it gives one window that is near.
    """
    if windows.adaptive or not windows.size:
        return 0, windows.outputs
    first = ceil_div(elements[0] + windows.before - windows.extent + 1, windows.stride)
    first = min(max(first, 0), windows.outputs - 1)
    return first, min(
        max(ceil_div(elements[1] + windows.before, windows.stride), first + 1), windows.outputs
    )


class Job(ABC):
    """An operator that can be computed one block of its results at a time."""

    def __init__(self, geometry: Geometry, results: Sequence[Spec]) -> None:
        self.geometry, self.results, self.shape = geometry, results, results[0].shape
        pooled = dict(zip(geometry.axes, geometry.windows, strict=True))
        # For every axis of x. One that is not pooled has windows of one element.
        self.windows = [
            pooled.get(n, Windows(size, size, 1)) for n, size in enumerate(geometry.input_shape)
        ]
        # Uneven bins depend on the whole axis, so those of such a job are never cut.
        self.whole_axes = geometry.axes if any(w.adaptive for w in geometry.windows) else ()

    def read_among(self, inputs: list[T]) -> list[T]:
        """Those of the operator's inputs that the job reads."""
        return inputs

    def reads(self, axis: int, span: Span) -> list[Span]:
        """The span of each input along `axis` that this span of the results needs."""
        return [elements_under(self.windows[axis], span)]

    @abstractmethod
    def compute(self, box: Box, *blocks: Array) -> tuple[Array, ...]:
        """This box of each result, from the boxes that it reads."""

    def boxes_read(self, box: Box) -> list[Box]:
        return list(zip(*(self.reads(axis, span) for axis, span in enumerate(box)), strict=True))

    def step(self, axis: int) -> int:
        """How many elements of x lie between two neighbouring results."""
        return self.windows[axis].stride

    def _local(self, pooling: Pooling, outputs: Box) -> Pooling:
        """The options that pool one block alone. Padding remains only at the array's own edges."""
        if self.whole_axes:
            return pooling
        padding = []
        for axis, windows in zip(self.geometry.axes, self.geometry.windows, strict=True):
            start, stop = _reach(windows, outputs[axis])
            padding.append((max(-start, 0), min(max(stop - windows.size, 0), windows.after)))
        return _with_padding(pooling, self.geometry.windows, tuple(padding))


@functools.lru_cache(256)
def _with_padding(pooling: Pooling, axes: tuple[Windows, ...], padding: Box) -> Pooling:
    config = PoolConfig(
        tuple(w.window for w in axes),
        stride=tuple(w.stride for w in axes),
        padding=padding,
        dilation=tuple(w.dilation for w in axes),
        ceil_mode=True,  # What is left of the last window then overhangs.
        layout=pooling.config.layout,
    )
    return pooling._replace(config=config)


class ForwardJob(Job):
    """A pooling operator. A block reads the elements under its windows, halo included."""

    def __init__(self, run: Run, operator: str, x: Spec, pooling: Pooling) -> None:
        results = ops.get(operator).infer([x], pooling)
        super().__init__(pooling.geometry(x.shape), results)
        self.run, self.operator, self.pooling = run, operator, pooling

    def compute(self, box: Box, *blocks: Array) -> tuple[Array, ...]:
        y, *indices = self.run(self.operator, blocks, self._local(self.pooling, box))
        return y, *(self._in_whole_plane(each, self.boxes_read(box)[0]) for each in indices)

    def _in_whole_plane(self, indices: Array, elements: Box) -> Array:
        spans = tuple(elements[axis] for axis in self.geometry.axes)
        local = np.unravel_index(np.maximum(indices, 0), shape_of(spans))
        moved = np.zeros_like(indices)
        for place, (start, _), windows in zip(local, spans, self.geometry.windows, strict=True):
            moved = moved * windows.size + (place + start)
        return np.where(indices < 0, indices, moved)


class BackwardJob(Job):
    """A pooling gradient. It reads x if the gradient needs it, and then dy.

    A block takes in every window that lies over it, so no two blocks add to the same element.
    """

    def __init__(self, run: Run, operator: str, inputs: Sequence[Spec], pooling: Pooling) -> None:
        given = list(inputs[:2])
        if pooling.sorts:
            given += ops.get("median_pool").infer(given[:1], pooling)
        results = ops.get(operator).infer(given, pooling)
        super().__init__(pooling.geometry(results[0].shape), results)
        self.run, self.operator, self.pooling = run, operator, pooling

    def read_among(self, inputs: list[T]) -> list[T]:
        return (
            inputs[:2] if self.pooling.gradient_reads_x else [inputs[position_of_dy(len(inputs))]]
        )

    def reads(self, axis: int, span: Span) -> list[Span]:
        outputs = windows_over(self.windows[axis], span)
        return self.read_among([elements_under(self.windows[axis], outputs), outputs])

    def step(self, axis: int) -> int:
        return 1

    def compute(self, box: Box, *blocks: Array) -> tuple[Array, ...]:
        outputs = self.boxes_read(box)[-1]
        elements = tuple(map(elements_under, self.windows, outputs))
        pooling = self._local(self.pooling, outputs)._replace(input_shape=shape_of(elements))
        if pooling.sorts:
            blocks += self.run("median_pool", blocks[:1], pooling)
        (dx,) = self.run(self.operator, blocks, pooling)
        if elements == box:
            return (dx,)
        result = np.zeros(shape_of(box), dx.dtype)
        common = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(box, elements, strict=True))
        if min(shape_of(common)) > 0:
            result[key_of(common, box)] = dx[key_of(common, elements)]
        return (result,)


class TiledJob(Job):
    """Downsampling: windows that tile an array of any rank, reduced by a given function."""

    def __init__(self, reduce: Callable[[Array], Array], geometry: Geometry, x: Spec) -> None:
        super().__init__(geometry, [Spec(geometry.output_shape, x.dtype)])
        self.reduce = reduce

    def compute(self, box: Box, *blocks: Array) -> tuple[Array, ...]:
        return (self.reduce(*blocks),)


def pooling_job(run: Run, operator: str, inputs: Sequence[Spec], pooling: Pooling) -> Job:
    if operator.endswith("_grad"):
        return BackwardJob(run, operator, inputs, pooling)
    return ForwardJob(run, operator, inputs[0], pooling)
