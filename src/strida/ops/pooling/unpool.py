"""Unpooling, which puts each value back at the index that max pooling reported."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.errors import BoundsError, ShapeError
from strida.core.layout import pooled_axes
from strida.core.pool_config import per_axis
from strida.core.spec import Shape, Spec
from strida.ops.derivatives import Derivative
from strida.ops.pooling.reference import from_planes, to_planes
from strida.ops.registry import Operator, add


class Unpooling(NamedTuple):
    output_size: int | tuple[int, ...]  # The pooled axes' sizes, or the whole shape.
    layout: str | None = None

    def output_shape(self, shape: Shape) -> Shape:
        axes = pooled_axes(shape, self.layout)
        given = self.output_size
        if isinstance(given, tuple) and len(given) == len(shape):
            if any(given[axis] != size for axis, size in enumerate(shape) if axis not in axes):
                raise ShapeError(f"output_size {given} changes the N or C of shape {shape}")
            return given
        sizes = dict(zip(axes, per_axis(given, len(axes), "output_size"), strict=True))
        return tuple(sizes.get(axis, size) for axis, size in enumerate(shape))


def check_indices(indices: Array, elements: int) -> None:
    outside = (indices < -1) | (indices >= elements)
    if outside.any():
        where = tuple(int(i) for i in np.unravel_index(outside.argmax(), outside.shape))
        raise BoundsError(
            f"index {indices[where]} at {where} is out of range: a plane of the output has "
            f"{elements} cells, so indices run from 0 to {elements - 1}, or are -1"
        )


def _infer(inputs: Sequence[Spec], unpooling: Unpooling) -> tuple[Spec, ...]:
    y, indices = inputs
    dtypes.require(y.dtype, dtypes.ORDERED, "y")
    dtypes.require(indices.dtype, dtypes.SIGNED + dtypes.UNSIGNED, "indices")
    if indices.shape != y.shape:
        raise ShapeError(f"indices have shape {indices.shape}, but y has {y.shape}")
    return (Spec(unpooling.output_shape(y.shape), y.dtype),)


def _reference(inputs: Sequence[Array], unpooling: Unpooling) -> tuple[Array, ...]:
    y, indices = inputs
    axes, shape = pooled_axes(y.shape, unpooling.layout), unpooling.output_shape(y.shape)
    result = to_planes(np.zeros(shape, y.dtype), axes)
    check_indices(indices, result.shape[1])
    values = to_planes(y, axes)
    for (plane, position), index in np.ndenumerate(to_planes(indices, axes)):
        if index != -1:
            result[plane, index] = values[plane, position]
    return (from_planes(result, shape, axes),)


def _through(operator: str) -> list[Derivative]:
    """Unpooling and its gradient are linear, and each is the transpose of the other."""
    return [
        Derivative(
            "indices attributes",
            lambda f, dy, indices, attributes: f.apply(operator, [dy, *indices], attributes),
        )
    ]


def _infer_gradient(inputs: Sequence[Spec], unpooling: Unpooling) -> tuple[Spec, ...]:
    dy, indices = inputs
    dtypes.require(dy.dtype, dtypes.FLOATS, "dy")
    y = Spec(indices.shape, dy.dtype)
    (expected,) = _infer([y, indices], unpooling)
    if dy.shape != expected.shape:
        raise ShapeError(f"dy has shape {dy.shape}, but unpooling gives {expected.shape}")
    return (y,)


def _gradient_reference(inputs: Sequence[Array], unpooling: Unpooling) -> tuple[Array, ...]:
    """A value that was skipped or overwritten had no effect, and gets no gradient."""
    dy, indices = inputs
    axes = pooled_axes(indices.shape, unpooling.layout)
    incoming, targets = to_planes(dy, axes), to_planes(indices, axes)
    check_indices(indices, incoming.shape[1])
    planes, positions = np.nonzero(targets != -1)
    last_writer = np.full(incoming.shape, -1)
    np.maximum.at(last_writer, (planes, targets[planes, positions]), positions)
    planes, elements = np.nonzero(last_writer >= 0)
    result = np.zeros(targets.shape, dy.dtype)
    result[planes, last_writer[planes, elements]] = incoming[planes, elements]
    return (from_planes(result, indices.shape, axes),)


# fmt: off
add(Operator("max_unpool", "Each value at its index, and zero elsewhere",
             _infer, _reference, _through("max_unpool_grad"), record=Unpooling))
add(Operator("max_unpool_grad", "The gradient of max_unpool",
             _infer_gradient, _gradient_reference, _through("max_unpool"), record=Unpooling))
# fmt: on
