"""`as_strided`, where it only rearranges all the elements of a dense tensor.

PyTorch calls it on the global average of a channels-last tensor, so most classifiers have one.
"""

import math
from collections.abc import Sequence

import strida as sd
from strida.core import shapes
from strida.core.dims import is_surely_same, value_of
from strida.tensor.tensor import Tensor
from strida.torch.operators.table import Stored, Unsupported, rule

PARTIAL = "it does not take each element of a dense tensor once"


@rule("as_strided", types="kept")
def as_strided(
    x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None, *, stored: Stored
) -> Tensor:
    own, viewed = _orders(x, shape, strides, offset, stored)
    return _rearranged(x, own, shape, viewed)


@rule("as_strided_scatter", types="kept")
def as_strided_scatter(
    x: Tensor,
    values: Tensor,
    shape: Sequence[int],
    strides: Sequence[int],
    offset: int | None,
    *,
    stored: Stored,
) -> Tensor:
    own, viewed = _orders(x, shape, strides, offset, stored)
    return _rearranged(values, viewed, x.shape, own)


def _orders(
    x: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None, stored: Stored
) -> tuple[Sequence[int], Sequence[int]]:
    """The axes of x and of the view, each from the outermost in memory."""
    # An offset counts from the start of the storage, where a graph's input may lie anywhere.
    starts_with_x = offset is None or (is_surely_same(offset, 0) and not stored.is_input)
    if stored.order is None or not starts_with_x:
        raise Unsupported(PARTIAL)
    order, span = sorted(range(len(shape)), key=lambda axis: -value_of(strides[axis])), 1
    for axis in reversed(order):
        if not (is_surely_same(shape[axis], 1) or is_surely_same(strides[axis], span)):
            raise Unsupported(PARTIAL)
        span *= shape[axis]
    if not is_surely_same(span, math.prod(x.shape)):
        raise Unsupported(PARTIAL)
    return stored.order, order


def _rearranged(
    x: Tensor, order: Sequence[int], shape: Sequence[int], new_order: Sequence[int]
) -> Tensor:
    in_memory = sd.permute_dims(x, tuple(order)).reshape([shape[axis] for axis in new_order])
    return sd.permute_dims(in_memory, shapes.inverse_order(tuple(new_order)))
