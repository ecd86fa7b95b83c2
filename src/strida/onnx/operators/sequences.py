"""Sequences, which are lists of tensors, and optionals, which are a value or None."""

import strida as sd
from strida.core.errors import ArgumentError, BoundsError
from strida.onnx.operators.arranging import parts_of
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import OnnxValue, ints, number, tensor
from strida.tensor.tensor import Tensor

Items = list[Tensor]


def _position(items: Items, position: Tensor | None, room: int = 0) -> int:
    """By default, the last."""
    place: int = len(items) + room - 1 if position is None else number(position)
    if not -len(items) <= place < len(items) + room:
        raise BoundsError(f"position {place} is out of range for a sequence of {len(items)}")
    return place + len(items) * (place < 0)


@operator("SequenceConstruct", "SequenceEmpty")
def construct(*items: Tensor, dtype: int = 0) -> Items:
    return list(items)


@operator("SequenceLength")
def length(items: Items) -> Tensor:
    return tensor(len(items), sd.int64)


@operator("SequenceAt")
def item_at(items: Items, position: Tensor) -> Tensor:
    return items[_position(items, position)]


@operator("SequenceInsert")
def insert(items: Items, item: Tensor, position: Tensor | None = None) -> Items:
    place = _position(items, position, room=1)
    return [*items[:place], item, *items[place:]]


@operator("SequenceErase")
def erase(items: Items, position: Tensor | None = None) -> Items:
    place = _position(items, position)
    return items[:place] + items[place + 1 :]


@operator("ConcatFromSequence")
def join(items: Items, *, axis: int, new_axis: int = 0) -> Tensor:
    return sd.stack(items, axis=axis) if new_axis else sd.concat(items, axis=axis)


@operator("SplitToSequence")
def split(x: Tensor, split: Tensor | None = None, *, axis: int = 0, keepdims: int = 1) -> Items:
    if split is None and not keepdims:
        return list(sd.unstack(x, axis=axis))
    if split is not None and split.ndim:
        return parts_of(x, ints(split), axis)
    size, longest = x.shape[axis], 1 if split is None else number(split)
    return parts_of(x, [min(longest, size - start) for start in range(0, size, longest)], axis)


@operator("Optional")
def optional(value: OnnxValue = None, *, type: object = None) -> OnnxValue:
    return value


@operator("OptionalHasElement")
def has_element(value: OnnxValue = None) -> Tensor:
    return tensor(value is not None)


@operator("OptionalGetElement")
def element(value: OnnxValue) -> OnnxValue:
    if value is None:
        raise ArgumentError("the optional is empty")
    return value
