"""Stores that show other stores in another arrangement, or with other values."""

import itertools
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import numpy as np

from strida.chunked.jobs import Box, shape_of
from strida.core.dtypes import Array, DType
from strida.core.shapes import inverse_order
from strida.core.spec import Shape
from strida.volumes.description import SAMPLES, Axis, Description
from strida.volumes.stamps import Stamp
from strida.volumes.stores import Store


class View(Store):
    """It has no files of its own, so it leaves the checks and the errors to its parts."""

    def __init__(self, parts: Sequence[Store], shape: Shape, dtype: DType) -> None:
        super().__init__(parts[0].path, shape, dtype)
        self.parts, self.name, self.is_picture = parts, parts[0].name, parts[0].is_picture

    def read(self, box: Box) -> Array:
        return self._read(box)

    def write(self, box: Box, block: Array) -> int:
        return self._write(box, block)

    def call(self, name: Path) -> None:
        self.name = name
        for part in self.parts:
            part.call(name)

    @property
    def files(self) -> set[Path]:
        return set().union(*(part.files for part in self.parts))

    def watch_files(self, stamps: dict[Path, Stamp]) -> None:
        for part in self.parts:
            part.watch_files(stamps)

    def check_stamps(self) -> None:
        for part in self.parts:
            part.check_stamps()

    def check_unchanged(self) -> None:
        for part in self.parts:
            part.check_unchanged()

    def _check_draft(self) -> None:
        for part in self.parts:
            part._check_draft()

    def _tally(self) -> int:
        return sum(part._tally() for part in self.parts)

    def close(self) -> None:
        for part in self.parts:
            part.close()


class _Rearranged(View):
    def __init__(self, base: Store, order: Sequence[int], flipped: Collection[int]) -> None:
        super().__init__([base], tuple(base.shape[n] for n in order), base.dtype)
        self.axes, self.flipped = tuple(order), tuple(flipped)
        self.chunks = tuple(base.chunks[n] for n in order)
        self.shards = tuple(base.shards[n] for n in order)
        is_reversed = list(order) == sorted(order, reverse=True)
        self.order = ("F" if base.order == "C" else "C") if is_reversed else base.order
        self.description = base.description.permuted(order)

    def _in_base(self, box: Box) -> Box:
        return tuple(
            (size - box[place][1], size - box[place][0]) if axis in self.flipped else box[place]
            for axis, (place, size) in enumerate(
                zip(inverse_order(self.axes), self.parts[0].shape, strict=True)
            )
        )

    def _read(self, box: Box) -> Array:
        return np.flip(self.parts[0].read(self._in_base(box)), self.flipped).transpose(self.axes)

    def peek(self, box: Box) -> Array:
        return np.flip(self.parts[0].peek(self._in_base(box)), self.flipped).transpose(self.axes)

    def _write(self, box: Box, block: Array) -> int:
        stored = np.flip(block.transpose(inverse_order(self.axes)), self.flipped)
        return self.parts[0].write(self._in_base(box), stored)


def rearranged(base: Store, order: Sequence[int], flipped: Collection[int] = ()) -> Store:
    """Some of its axes are flipped, and then axis `order[i]` becomes axis i."""
    is_same = list(order) == sorted(order) and not flipped
    return base if is_same else _Rearranged(base, order, flipped)


class Stacked(View):
    """Arrays of one shape and type, along a new first axis."""

    def __init__(self, parts: Sequence[Store], axis: Axis) -> None:
        first = parts[0]
        super().__init__(parts, (len(parts), *first.shape), first.dtype)
        self.chunks, self.shards, self.is_picture = (1, *first.chunks), (1, *first.shards), False
        self.description = first.description.but(axes=(axis, *first.description.axes))

    def _read(self, box: Box) -> Array:
        block = np.empty(shape_of(box), self.dtype)
        for place, part in enumerate(itertools.islice(self.parts, *box[0])):
            block[place] = part.read(box[1:])
        return block

    def _write(self, box: Box, block: Array) -> int:
        parts = itertools.islice(self.parts, *box[0])
        return sum(part.write(box[1:], each) for part, each in zip(parts, block, strict=True))


class Converted(View):
    """Each pixel is a function of the same pixel in some stores, which have the same pixels.

    The function takes and gives blocks whose last axis is the samples, even where there is one.
    """

    def __init__(
        self, parts: Sequence[Store], convert: Callable[..., Array], description: Description
    ) -> None:
        base, self.convert = parts[0], convert
        self.sample_axes = [x.description.roles.find(SAMPLES) for x in parts]
        counts = [1 if n < 0 else x.shape[n] for x, n in zip(parts, self.sample_axes, strict=True)]
        pixel = convert(*(np.zeros((1, n), x.dtype) for x, n in zip(parts, counts, strict=True)))
        axes, shape, chunks = list(description.axes), list(base.shape), list(base.chunks)
        self.axis = self.sample_axes[0]
        if self.axis >= 0:
            shape[self.axis] = chunks[self.axis] = pixel.size
        elif pixel.size > 1:
            self.axis = len(shape)
            axes, shape = [*axes, Axis(SAMPLES)], [*shape, pixel.size]
            chunks.append(pixel.size)
        super().__init__(parts, tuple(shape), pixel.dtype)
        self.chunks, self.order = tuple(chunks), base.order
        self.description = description.but(axes=tuple(axes))

    def _read(self, box: Box) -> Array:
        pixels = box if self.axis < 0 else (*box[: self.axis], *box[self.axis + 1 :])
        parts = zip(self.parts, self.sample_axes, strict=True)
        block = self.convert(*(_samples_last(part, axis, pixels) for part, axis in parts))
        if self.axis < 0:
            return block[..., 0]
        return np.moveaxis(block[..., slice(*box[self.axis])], -1, self.axis)


def _samples_last(store: Store, axis: int, pixels: Box) -> Array:
    if axis < 0:
        return store.read(pixels)[..., None]
    return np.moveaxis(store.read((*pixels[:axis], store.whole[axis], *pixels[axis:])), axis, -1)
