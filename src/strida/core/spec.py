"""What is known about a tensor without its data."""

import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.lib.stride_tricks import as_strided

from strida.core.dtypes import Array, DType

Shape: TypeAlias = tuple[int, ...]

UNKNOWN = -1  # An extent that depends on the data, such as the number of nonzero elements.


class Spec(NamedTuple):
    """A shape and a type: all that an operator's meaning depends on."""

    shape: Shape
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Strided(NamedTuple):
    """A spec with a place in memory for each element: all that a kernel depends on."""

    shape: Shape
    dtype: DType
    strides: tuple[int, ...]  # In elements.

    @classmethod
    def of(cls, array: Array) -> "Strided":
        return cls(array.shape, array.dtype, tuple(s // array.itemsize for s in array.strides))

    @classmethod
    def dense(cls, spec: Spec, order: tuple[int, ...]) -> "Strided":
        """`spec` without gaps, with its axes nested as in `order`, outermost first."""
        strides = [0] * len(order)
        step = 1
        for axis in reversed(order):
            strides[axis] = step
            step *= max(spec.shape[axis], 1)
        return cls(spec.shape, spec.dtype, tuple(strides))

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, self.dtype)

    @property
    def byte_strides(self) -> tuple[int, ...]:
        return tuple([stride * self.dtype.itemsize for stride in self.strides])

    def span(self) -> tuple[int, int]:
        """Where its memory starts and stops, in bytes from its first element."""
        if 0 in self.shape:
            return 0, 0
        reaches = [(n - 1) * step for n, step in zip(self.shape, self.byte_strides, strict=True)]
        low = sum([reach for reach in reaches if reach < 0])
        return low, sum(reaches) - low + self.dtype.itemsize

    def over(self, memory: Array, offset: int) -> Array:
        """A NumPy view with this layout, whose first element lies `offset` bytes into `memory`."""
        offset = 0 if 0 in self.shape else offset
        return np.ndarray(self.shape, self.dtype, memory, offset, self.byte_strides)

    @property
    def is_row_major(self) -> bool:
        """Whether it is dense, with its last axis innermost."""
        dense = Strided.dense(self.spec, tuple(range(len(self.shape))))
        return self.strides_in(0) == dense.strides_in(0)

    @property
    def is_broadcast(self) -> bool:
        strides = self.strides
        return 0 in strides and any(
            n > 1 and not s for n, s in zip(self.shape, strides, strict=True)
        )

    def strides_in(self, ndim: int) -> tuple[int, ...]:
        """The strides that it has when it is broadcast to a shape with this many axes."""
        strides = self.strides
        if 1 in self.shape:
            strides = tuple([s * (n != 1) for n, s in zip(self.shape, strides, strict=True)])
        return (0,) * (ndim - len(strides)) + strides

    def with_rank(self, ndim: int) -> "Strided":
        extra = ndim - len(self.shape)
        return Strided((1,) * extra + self.shape, self.dtype, (0,) * extra + self.strides)

    def memory_order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory.

        A broadcast axis, or one of length 1, has no telling stride and keeps its position.
        """
        order = list(range(len(self.shape)))
        telling = [axis for axis in order if self.shape[axis] > 1 and self.strides[axis]]
        by_stride = sorted(telling, key=lambda axis: -abs(self.strides[axis]))
        for position, axis in zip(telling, by_stride, strict=True):
            order[position] = axis
        return tuple(order)

    def may_overlap_itself(self) -> bool:
        """False when each axis steps over all the memory that the finer axes span."""
        span = 1
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < span:
                return 0 not in self.shape
            span += stride * (size - 1)
        return False


def spanned_bytes(array: Array) -> Array:
    """A view of all the memory from an array's lowest byte to its highest."""
    low, high = Strided.of(array).span()
    if low == high:
        return np.empty(0, np.uint8)
    ends = [slice(-1, None) if step < 0 else slice(1) for step in array.strides]
    lowest = array[(*ends, ...)].reshape(1).view(np.uint8)
    return as_strided(lowest, (high - low,), (1,))


def stored_part(data: Array) -> Array:
    """Without the repeats that broadcasting made."""
    part: Array = data[(*[slice(None) if step else slice(1) for step in data.strides], ...)]
    return part
