"""Dense, uncompressed elements in a file, read and written a box at a time."""

import io
import itertools
import math
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from strida.chunked.jobs import Box
from strida.core.dtypes import Array, DType
from strida.core.files import FileError
from strida.core.platform.files import read_into
from strida.core.rounding import power_of_two_within
from strida.core.spec import Shape
from strida.volumes.stores import DRAFT_LOST, BufferedStore, Order

CALL_BYTES = 16 * 2**10  # A system call takes about as long as copying so many.
MOST_SIEVED_BYTES = 2**20  # Of one read that takes in the gaps between a box's rows.
LONGEST_RUN_BYTES = 2 * CALL_BYTES  # Rows up to this are read whole, so none is sieved twice.
MOST_SAMPLES = 16  # A last axis that is no longer is taken for a pixel, not a row.

T = TypeVar("T")


class Dense:
    """Where the elements of a row-major array lie, from its start."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape, self.dtype = shape, dtype
        self.strides = tuple(math.prod(shape[n + 1 :]) * dtype.itemsize for n in range(len(shape)))

    @property
    def run(self) -> Shape:
        """The box that is best read whole: a row of pixels, or a power of two of a long one."""
        box = [1] * len(self.shape)
        for axis in reversed(range(len(box))):
            room = max(LONGEST_RUN_BYTES // max(self.strides[axis], 1), 1)
            box[axis] = (
                max(self.shape[axis], 1) if self.shape[axis] <= room else power_of_two_within(room)
            )
            if axis < len(box) - 1 or self.shape[axis] > MOST_SAMPLES:
                break
        return tuple(box)

    def _starts(self, box: Box, outer: int, offset: int) -> Iterator[int]:
        """Where in the file the box starts, for each place along its first `outer` axes."""
        offsets = [
            range(start * stride, (stop if axis < outer else start + 1) * stride, stride)
            for axis, ((start, stop), stride) in enumerate(zip(box, self.strides, strict=True))
        ]
        return map(sum, itertools.product([offset], *offsets))

    def fill(self, block: Array, box: Box, file: io.FileIO, offset: int) -> None:
        """The block is dense, and has this array's type."""
        outer, span = _cheapest_reads(block.shape, self.strides, block.itemsize)
        runs = block.reshape(-1, *block.shape[outer:])
        if span == runs[:1].nbytes:
            rows = runs.reshape(len(runs), -1).view(np.uint8)
            for row, start in zip(rows, self._starts(box, outer, offset), strict=True):
                read_exactly(file, row, start)
            return
        sieve = np.empty(span, np.uint8)
        wanted: Array = np.ndarray(runs.shape[1:], self.dtype, sieve, strides=self.strides[outer:])
        for run, start in zip(runs, self._starts(box, outer, offset), strict=True):
            read_exactly(file, sieve, start)
            run[...] = wanted

    def write(self, block: Array, box: Box, file: io.BufferedRandom, offset: int) -> None:
        block = np.ascontiguousarray(block, self.dtype)
        outer = max((n for n, size in enumerate(self.shape) if block.shape[n] != size), default=0)
        rows = block.reshape(math.prod(block.shape[:outer]), -1).view(np.uint8)
        for row, start in zip(rows, self._starts(box, outer, offset), strict=True):
            file.seek(start)
            file.write(row.data)


class RawFile(BufferedStore):
    """Dense elements from some offset on, as in a .npy file or a plain TIFF stack.

    It is never mapped into memory, where a cut file or a full disk would kill the process.
    """

    def __init__(
        self, path: Path, offset: int, shape: Shape, dtype: DType, order: Order = "C"
    ) -> None:
        super().__init__(path, shape, dtype)
        self.offset, self.order = offset, order
        self._dense = Dense(self._as_stored(self.shape), dtype)
        self.chunks = self._as_stored(self._dense.run)
        self.file_bytes = path.stat().st_size

    def _as_stored(self, by_axis: tuple[T, ...]) -> tuple[T, ...]:
        return by_axis[::-1] if self.order == "F" else by_axis

    def check_length(self) -> None:
        if (size := max(self.file_bytes - self.offset, 0)) < self.spec.nbytes:
            raise FileError(
                f"it is cut short: {self.spec} needs {self.spec.nbytes} bytes, and it has {size}"
            )

    def _check_draft(self) -> None:
        """It has its full size from the start, so that a later write cannot hide a cut."""
        if not self.path.exists() or self.path.stat().st_size != self.file_bytes:
            raise FileError(DRAFT_LOST)

    def _fill(self, block: Array, box: Box) -> None:
        with self.path.open("rb", buffering=0) as file:
            stored = block.T if self.order == "F" else block
            self._dense.fill(stored, self._as_stored(box), file, self.offset)

    def _write(self, box: Box, block: Array) -> int:
        if block.size:
            with self.path.open("r+b") as file:
                stored = block.T if self.order == "F" else block
                self._dense.write(stored, self._as_stored(box), file, self.offset)
        return 0


def _cheapest_reads(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The quickest way to read a box: over how many axes to loop, and the bytes of each read.

    Short rows that lie close together are read along with the gaps between them (data sieving).
    """
    choices = []
    for outer in range(len(shape) + 1):
        inner = zip(shape[outer:], strides[outer:], strict=True)
        span = itemsize + sum((size - 1) * stride for size, stride in inner)
        if span <= max(math.prod(shape[outer:]) * itemsize, MOST_SIEVED_BYTES):
            choices.append((math.prod(shape[:outer]) * (span + CALL_BYTES), outer, span))
    return min(choices)[1:]


def read_exactly(file: io.FileIO, buffer: Array, offset: int) -> None:
    done = 0
    while done < len(buffer):  # One call gives at most 2 GiB.
        count = read_into(file, buffer[done:].data, offset + done)
        if not count:
            raise FileError("it is cut short")
        done += count
