"""Where values lie in memory. A view costs nothing: it only changes an offset and strides."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from strida.compiler.ir import Value
from strida.core import shapes
from strida.core.spec import Shape, Strided
from strida.ops.attributes import AlongAxes, Attributes, BasicIndex, DiagonalOffset, Permutation
from strida.runtime.program import Operand


class Kind(enum.Enum):
    INPUT = enum.auto()
    RESULT = enum.auto()
    ARENA = enum.auto()  # An intermediate value.
    CONSTANT = enum.auto()
    CURSOR = enum.auto()  # Memory that a loop points elsewhere in each iteration.
    COUNTER = enum.auto()  # No memory: each element is its own offset from the first.


class Buffer:
    """A stretch of memory. It has no address until the whole program is laid out."""

    __slots__ = ("first_step", "kind", "last_step", "nbytes", "number", "start", "value")

    def __init__(self, kind: Kind, nbytes: int = 0, value: Value | None = None) -> None:
        self.kind, self.nbytes, self.value = kind, nbytes, value  # A constant has a value.
        self.first_step = self.last_step = -1
        # Which of the program's buffers holds it, and from which byte.
        self.number = self.start = 0


class Place(NamedTuple):
    buffer: Buffer
    offset: int  # In elements.
    strided: Strided

    def operand(self) -> Operand:
        """Only after the program is laid out."""
        offset = self.buffer.start + self.offset * self.strided.dtype.itemsize
        return Operand(self.buffer.number, offset, self.strided)

    def viewed(self, op: str, shape: Shape, attributes: Attributes) -> "Place | None":
        """None for a reshape that these strides do not allow."""
        offset, strides = VIEWS[op](self.strided, shape, attributes)
        if strides is None:
            return None
        return Place(self.buffer, self.offset + offset, Strided(shape, self.strided.dtype, strides))

    def is_at(self, other: "Place") -> bool:
        """Whether its elements are the other's. The stride of an axis of extent 1 is free."""
        mine, theirs = ((x.buffer, x.offset, x.strided.strides_in(0)) for x in (self, other))
        return mine == theirs

    def fills_buffer(self) -> bool:
        strided = self.strided
        dense = Strided.dense(strided.spec, strided.memory_order())
        is_dense = dense.strides_in(0) == strided.strides_in(0)
        return is_dense and not self.offset and strided.spec.nbytes == self.buffer.nbytes


Moved = tuple[int, tuple[int, ...] | None]


def _reshape(x: Strided, shape: Shape, _: Attributes) -> Moved:
    """Each new axis must lie within one run of old axes that follow on from each other."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(x.shape, x.strides, strict=True):
        if size != 1:
            runs.append(
                (size * (runs.pop()[0] if runs and runs[-1][1] == size * stride else 1), stride)
            )
    strides = []
    left, stride = 1, 1
    for size in reversed(shape):
        if left == 1 and size != 1:
            left, stride = runs.pop()
        if left % size:
            return 0, None
        strides.append(stride)
        left, stride = left // size, stride * size
    return 0, tuple(reversed(strides))


def order_after_reshape(x: Strided, shape: Shape) -> list[int]:
    """For a reshape that must copy. Axes that merge or split stay together, where they lay in x."""
    groups: list[tuple[int, list[int]]] = []
    old = [(size, abs(stride)) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1]
    axes: list[int] = []
    finest, covered, taken = [], 1, 1
    for axis, size in enumerate(shape):
        axes.append(axis)
        covered *= size
        while taken < covered:
            length, stride = old.pop(0)
            taken *= length
            finest += [stride] if stride else []
        if taken == covered and (finest or not groups):
            groups.append((min(finest, default=2**63), axes))
            axes, finest = [], []
    groups[-1][1].extend(axes)
    return [axis for _, group in sorted(groups, key=lambda pair: -pair[0]) for axis in group]


def _broadcast(x: Strided, shape: Shape, _: Attributes) -> Moved:
    return 0, x.strides_in(len(shape))


def _permute(x: Strided, shape: Shape, attributes: Permutation) -> Moved:
    order = reversed(range(len(shape))) if attributes.axes is None else attributes.axes
    return 0, tuple([x.strides[axis] for axis in order])


def _index(x: Strided, shape: Shape, attributes: BasicIndex) -> Moved:
    offset, strides, axis = 0, [], 0
    for entry in attributes.key:
        if entry is None:
            strides.append(0)
            continue
        size, stride = x.shape[axis], x.strides[axis]
        if isinstance(entry, slice):
            picked, count, step = shapes.sliced(size, entry)
            strides.append(stride if step == 1 or count <= 1 else step * stride)
        else:
            picked = entry + size if entry < 0 else entry
        offset, axis = offset + picked * stride, axis + 1
    return offset, (*strides, *x.strides[axis:])


def _flip(x: Strided, shape: Shape, attributes: AlongAxes) -> Moved:
    axes = shapes.as_axes(attributes.axis, len(shape))
    key = tuple(slice(None, None, -1 if n in axes else 1) for n in range(len(shape)))
    return _index(x, shape, BasicIndex(key))


def _diagonal(x: Strided, shape: Shape, attributes: DiagonalOffset) -> Moved:
    offset = attributes.offset
    *stack, down, across = x.strides
    return offset * across if offset > 0 else -offset * down, (*stack, down + across)


VIEWS: dict[str, Callable[..., Moved]] = {
    **dict.fromkeys(["expand_dims", "reshape", "squeeze"], _reshape),
    "broadcast_to": _broadcast,
    "diagonal": _diagonal,
    "flip": _flip,
    "index": _index,
    "main_diagonal": lambda x, shape, _: (0, (sum(x.strides),)),
    "permute_dims": _permute,
}
