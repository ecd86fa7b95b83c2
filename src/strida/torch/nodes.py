"""What an FX node says of itself. Its *fake* is a tensor with the result's metadata and no data."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import fx

from strida.torch.extents import SYMBOLIC, example_of, extent_name

aten = torch.ops.aten
# They give views, though their schemas do not say so.
UNMARKED_VIEWS = (aten._unsafe_view.default, aten.unsafe_split.Tensor)


def fake_of(node: fx.Node) -> Any:
    return node.meta.get("val")


def tensors_in(value: Any) -> list[torch.Tensor]:
    values = value if isinstance(value, tuple | list) else [value]
    return [each for each in values if isinstance(each, torch.Tensor)]


def is_number(node: fx.Node) -> bool:
    return isinstance(fake_of(node), (*SYMBOLIC, int, float))


def is_item(node: fx.Node) -> bool:
    """Whether it picks one of another node's several results."""
    return node.target is operator.getitem


def is_view(node: fx.Node) -> bool:
    if is_item(node):
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False)) or node.target in UNMARKED_VIEWS


def mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def dense_order(fake: torch.Tensor) -> tuple[int, ...] | None:
    """Its axes from the outermost in memory, or None if its elements overlap or leave gaps."""
    shape, strides = (list(map(example_of, each)) for each in (fake.shape, fake.stride()))
    if None in (*shape, *strides):
        return None
    order = sorted(range(fake.ndim), key=lambda axis: (-strides[axis], shape[axis] == 1))
    expected = 1
    for axis in reversed(order):
        if shape[axis] > 1 and strides[axis] != expected and 0 not in shape:
            return None
        expected *= shape[axis]
    return tuple(order) if example_of(fake.storage_offset()) == 0 else None


class Source(NamedTuple):
    """Where a call's value of a symbol is found: a graph's input, or its extent along an axis."""

    node: fx.Node
    axis: int | None
    example: int


def sources_of_symbols(inputs: Iterable[fx.Node]) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for node in inputs:
        fake = fake_of(node)
        is_tensor = isinstance(fake, torch.Tensor)
        for axis, size in enumerate(fake.shape if is_tensor else [fake]):
            if name := extent_name(size):
                sources.setdefault(
                    name, Source(node, axis if is_tensor else None, example_of(size))
                )
    return sources
