"""Functions that give another view of the same memory."""

from collections.abc import Sequence

from strida.core import shapes
from strida.core.errors import NUMPY_ERRORS, ArgumentError, ShapeError
from strida.core.spec import Shape
from strida.ops import views
from strida.ops.arranging import COPY
from strida.tensor.eager import composite, compute, compute_view
from strida.tensor.memory import is_view_of
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_tensor, wrap, wrap_view

__all__ = [
    "broadcast_along", "broadcast_arrays", "broadcast_shapes", "broadcast_to", "expand_dims",
    "flip", "main_diagonal", "matrix_transpose", "moveaxis", "permute_dims", "reshape", "squeeze",
    "unstack",
]  # fmt: skip


def reshape(x: ArrayLike, /, shape: Ints, *, copy: bool | None = None) -> Tensor:
    """The elements, in row-major order, in another shape: a view where the strides allow it.

    One extent may be -1. With `copy=True` it is never a view, and with `copy=False` it must be.
    """
    if type(x) is Tensor and (host := x._host) is not None and copy is None:
        try:
            result = views.RESHAPE.function(host, shape)
            return wrap_view(result, x) if is_view_of(result, host) else wrap(result)
        except NUMPY_ERRORS:
            pass
    return _reshape(x, shape, copy)


@composite
def _reshape(x: ArrayLike, shape: Ints, copy: bool | None) -> Tensor:
    x = compute(COPY, x, "C") if copy else as_tensor(x)
    result = compute(views.RESHAPE, x, shape)
    if not isinstance(result, Symbolic):
        is_view = result.is_view if x._host is None else is_view_of(result._array, x._host)
        result._is_view = is_view and not copy
        if copy is False and not result.is_view:
            raise ArgumentError(
                f"copy=False, but shape {x.shape} with strides {x.strides} needs a copy to become "
                f"{result.shape}"
            )
    return result


def permute_dims(x: ArrayLike, /, axes: Sequence[int]) -> Tensor:
    """Axis i of the result is axis `axes[i]` of x."""
    return compute_view(views.PERMUTE, x, axes)


def transpose(x: Tensor) -> Tensor:
    """All the axes in reverse order."""
    return compute(views.PERMUTE, x, None) if x._host is None else wrap_view(x._host.T, x)


def matrix_transpose(x: ArrayLike, /) -> Tensor:
    """The last two axes swapped."""
    if type(x) is Tensor and (host := x._host) is not None and host.ndim > 1:
        return wrap_view(host.mT, x)
    return _matrix_transpose(x)


@composite
def _matrix_transpose(x: ArrayLike) -> Tensor:
    x = as_tensor(x)
    if x.ndim < 2:
        raise ShapeError(f"it needs a matrix or a stack of them, not shape {x.shape}")
    return permute_dims(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


@composite
def moveaxis(x: ArrayLike, source: Ints, destination: Ints, /) -> Tensor:
    """Some axes moved to new places, with the rest in their old order."""
    x = as_tensor(x)
    return compute(views.PERMUTE, x, shapes.moved_order(x.ndim, source, destination))


def squeeze(x: ArrayLike, /, axis: Ints | None) -> Tensor:
    """Without the given axes, which must have extent 1. None drops all such axes."""
    return compute_view(views.SQUEEZE, x, axis)


def expand_dims(x: ArrayLike, /, axis: Ints | None = 0) -> Tensor:
    """With new axes of extent 1, at these places of the result."""
    return compute_view(views.EXPAND, x, axis)


def flip(x: ArrayLike, /, *, axis: Ints | None = None) -> Tensor:
    return compute_view(views.FLIP, x, axis)


def broadcast_to(x: ArrayLike, /, shape: Ints) -> Tensor:
    """A read-only view that repeats x to fill a shape."""
    return compute_view(views.BROADCAST, x, shape)


@composite
def broadcast_shapes(*shapes_: Ints) -> Shape:
    return shapes.broadcast(*map(shapes.as_shape, shapes_))


@composite
def broadcast_arrays(*arrays: ArrayLike) -> tuple[Tensor, ...]:
    tensors = [as_tensor(x) for x in arrays]
    shape = shapes.broadcast(*[x.shape for x in tensors])
    return tuple([x if x.shape == shape else broadcast_to(x, shape) for x in tensors])


@composite
def broadcast_along(v: ArrayLike, shape: Ints, axes: Ints | None = (1,)) -> Tensor:
    """A read-only view of `shape` that lays v's axes along `axes`, and repeats it along the rest.

    Extra axes of extent 1 in v are ignored, so a row or a column serves as a vector.
    """
    v, shape = as_tensor(v), shapes.as_shape(shape)
    axes = shapes.as_axes(axes, len(shape))
    wanted = tuple(shape[axis] for axis in axes)
    if v.ndim != len(axes):
        if [size for size in v.shape if size != 1] != [size for size in wanted if size != 1]:
            raise ShapeError(f"axes {axes} of {shape} need shape {wanted}, not {v.shape}")
        v = reshape(v, wanted)
    elif any(size not in (1, needed) for size, needed in zip(v.shape, wanted, strict=True)):
        raise ShapeError(f"axes {axes} of {shape} need shape {wanted}, not {v.shape}")
    ascending = permute_dims(v, shapes.inverse_order(axes))
    return broadcast_to(expand_dims(ascending, shapes.other_axes(axes, len(shape))), shape)


@composite
def main_diagonal(x: ArrayLike, form: str | None = None) -> Tensor:
    """A view of x[i, i, ..., i]: a vector, or with form "row" or "column" a matrix."""
    shapes.one_of(form, (None, "row", "column"), "form")
    diagonal = compute(views.MAIN_DIAGONAL, x)
    return diagonal if form is None else expand_dims(diagonal, 0 if form == "row" else 1)


@composite
def unstack(x: ArrayLike, /, *, axis: int = 0) -> tuple[Tensor, ...]:
    """One view for each position along an axis."""
    x = as_tensor(x)
    axis = shapes.as_axis(axis, x.ndim)
    before = (slice(None),) * axis
    return tuple([compute(views.INDEX, x, (*before, i)) for i in range(x.shape[axis])])
