"""Operators that give another view of the same memory.

Gradients go back through `embed`, which writes into such a view of an array of zeros.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.lib.stride_tricks import as_strided

from strida.core import dtypes, shapes
from strida.core.dims import has_dims
from strida.core.dtypes import Array
from strida.core.errors import BoundsError, ShapeError
from strida.core.spec import Shape, Spec
from strida.ops import registry, traits
from strida.ops.attributes import (
    AlongAxes,
    Attributes,
    Axes,
    BasicIndex,
    BasicKey,
    DiagonalOffset,
    IntoSlices,
    IntoView,
    NoAttributes,
    Permutation,
    ToShape,
)
from strida.ops.definition import define
from strida.ops.derivatives import ALL_INPUTS, UNCHANGED, Derivative
from strida.ops.emitting import Operators, TensorLike
from strida.ops.registry import ArrayOperator


def _view(
    name: str,
    summary: str,
    function: Callable[..., Array],
    derivative: Derivative,
    record: Callable[..., Attributes] = NoAttributes,
    *,
    infer: Callable[..., Spec],
    more: Sequence[traits.Trait] = (),
) -> ArrayOperator:
    return define(
        name, summary, function, infer, derivative, record=record, traits=[traits.VIEW, *more]
    )


def _index(x: Array, key: BasicKey) -> Array:
    """`key` holds integers, slices and None. The ellipsis makes even one element a view."""
    view: Array = x[(*key, ...)]
    return view


def _infer_index(x: Spec, key: BasicKey) -> Spec:
    if not has_dims((x.shape, key)):
        # NumPy says what is wrong with any key, and elements of no bytes take no memory.
        return Spec(_index(np.empty(x.shape, np.dtype([])), key).shape, x.dtype)
    sizes, shape = list(x.shape), []
    if sum(entry is not None for entry in key) > x.ndim:
        raise BoundsError(f"there are too many indices for shape {x.shape}")
    for entry in key:
        if entry is None:
            shape.append(1)
        elif isinstance(entry, slice):
            shape.append(shapes.sliced(sizes.pop(0), entry)[1])
        elif not -sizes[0] <= entry < sizes.pop(0):
            raise BoundsError(f"index {entry} is out of range for shape {x.shape}")
    return Spec((*shape, *sizes), x.dtype)


def _reshape(x: Array, to: int | Shape) -> Array:
    if type(to) is int and to >= -1:
        return x.reshape(to)
    for extent in to if type(to) is tuple else shapes.as_ints(to, "each extent of a shape"):
        if extent < -1:  # NumPy would read it as -1.
            raise ValueError("a negative extent")
    return x.reshape(to)


def _expand(x: Array, axis: Axes) -> Array:
    if type(axis) is int and 0 <= axis <= x.ndim:
        return x[(slice(None),) * axis + (None,)]
    added = shapes.as_ints(axis, "axis")
    key: list[slice | None] = [slice(None)] * (x.ndim + len(added))
    for new in shapes.as_axes(added, len(key)):
        key[new] = None
    return _index(x, tuple(key))


def _infer_expand(x: Spec, axis: Axes) -> Spec:
    added = shapes.as_ints(axis, "axis")
    ndim, sizes = x.ndim + len(added), iter(x.shape)
    new = shapes.as_axes(added, ndim)
    return Spec(tuple([1 if n in new else next(sizes) for n in range(ndim)]), x.dtype)


def _squeeze(x: Array, axis: Axes) -> Array:
    if not x.ndim:  # NumPy lets axis 0 pass here, and may return x itself.
        shapes.as_axes(axis, 0)
    return x.squeeze(axis).view()


def _infer_reshape(x: Spec, to: int | Shape) -> Spec:
    shape = shapes.as_ints(to, "each extent of a shape")
    if shape.count(-1) > 1 or any(size < -1 for size in shape):
        raise ShapeError(f"shape {shape} may have one -1, and no other negative extent")
    known = abs(math.prod(shape))
    filled = tuple(x.size // known if size == -1 and known else size for size in shape)
    if -1 in filled or math.prod(filled) != x.size:
        raise ShapeError(f"shape {x.shape} has {x.size} elements, which do not fill shape {shape}")
    return Spec(filled, x.dtype)


def permutation(axes: Axes, ndim: int) -> tuple[int, ...]:
    """None reverses the axes."""
    return tuple(reversed(range(ndim))) if axes is None else shapes.as_axes(axes, ndim)


def _infer_permute(x: Spec, axes: Axes) -> Spec:
    order = permutation(axes, x.ndim)
    if len(order) != x.ndim:
        raise ShapeError(f"axes {axes} must name each of the {x.ndim} axes of shape {x.shape}")
    return Spec(tuple(x.shape[axis] for axis in order), x.dtype)


def _infer_squeeze(x: Spec, axis: Axes) -> Spec:
    if axis is None:
        return Spec(tuple(size for size in x.shape if size != 1), x.dtype)
    axes = shapes.as_axes(axis, x.ndim)
    if any(x.shape[axis] != 1 for axis in axes):
        raise ShapeError(f"axes {axes} of shape {x.shape} must have extent 1")
    return Spec(shapes.reduced_shape(x.shape, axes, keepdims=False), x.dtype)


def _broadcast(x: Array, to: int | Shape) -> Array:
    """NumPy's own takes several microseconds, so the usual case is made from its strides."""
    if type(to) is not tuple or not x.flags.c_contiguous or len(to) < x.ndim or not x.size:
        return np.broadcast_to(x, to)
    strides = [0] * len(to)
    for axis, size in enumerate(x.shape, -x.ndim):
        if size != 1:
            strides[axis] = x.strides[axis]
            if size != to[axis]:
                raise ValueError("the shapes do not broadcast")
    view = np.ndarray(to, x.dtype, x, 0, strides)
    view.setflags(write=False)
    return view


def infer_broadcast(x: Spec, to: int | Shape) -> Spec:
    shape = shapes.as_shape(to)
    if shapes.broadcast(x.shape, shape) != shape:
        raise ShapeError(f"shape {x.shape} does not broadcast to the smaller shape {shape}")
    return Spec(shape, x.dtype)


def _flip(x: Array, axis: Axes) -> Array:
    key = [slice(None)] * x.ndim
    for flipped in shapes.as_axes(axis, x.ndim):
        key[flipped] = slice(None, None, -1)
    return _index(x, tuple(key))


def _infer_flip(x: Spec, axis: Axes) -> Spec:
    shapes.as_axes(axis, x.ndim)
    return x


def _infer_diagonal(x: Spec, offset: int) -> Spec:
    if x.ndim < 2:
        raise ShapeError(f"it needs a matrix or a stack of them, not shape {x.shape}")
    (*stack, rows, columns), offset = x.shape, shapes.as_int(offset, "offset")
    length = min(rows, columns - offset) if offset >= 0 else min(rows + offset, columns)
    return Spec((*stack, max(length, 0)), x.dtype)


def _diagonal(x: Array, offset: int) -> Array:
    _infer_diagonal(Spec(x.shape, x.dtype), offset)
    # Past the corner every diagonal is empty, and NumPy overflows on an offset of -2**31.
    view = x.diagonal(max(min(shapes.as_int(offset, "offset"), x.shape[-1]), -x.shape[-2]), -2, -1)
    view.flags.writeable = x.flags.writeable
    return view


def _main_diagonal(x: Array) -> Array:
    if x.ndim == 0:
        return x.reshape(1)
    return as_strided(x, (min(x.shape),), (sum(x.strides),))


def _embed(values: Array, shape: Shape, view: str, view_attributes: Attributes) -> Array:
    result = np.zeros(shape, values.dtype)
    (part,) = registry.get(view).reference([result], view_attributes)
    if values.ndim > part.ndim:  # NumPy would drop leading axes of extent 1.
        raise ValueError("the shapes do not broadcast")
    part[...] = values
    return result


def _infer_embed(values: Spec, to: Shape, view: str, view_attributes: Attributes) -> Spec:
    result = Spec(shapes.as_shape(to), values.dtype)
    shapes.one_of(view, ("index", "diagonal", "main_diagonal"), "view")
    (part,) = registry.get(view).infer([result], view_attributes)
    infer_broadcast(values, part.shape)
    return result


def _embed_derivative(
    f: Operators, dy: TensorLike, view: str, view_attributes: Attributes
) -> TensorLike:
    return f.apply(view, [dy], view_attributes)


def _add_slices(parts: Sequence[Array], shape: Shape, keys: Sequence[BasicKey]) -> Array:
    result = np.zeros(*_infer_add_slices([Spec(x.shape, x.dtype) for x in parts], shape, keys))
    for part, key in zip(parts, keys, strict=True):
        _index(result, key)[...] += part
    return result


def _infer_add_slices(parts: Sequence[Spec], shape: Shape, keys: Sequence[BasicKey]) -> Spec:
    result = Spec(shapes.as_shape(shape), parts[0].dtype)
    dtypes.require(result.dtype, dtypes.FLOATS, "each part")
    for part, key in zip(parts, keys, strict=True):
        if (part,) != INDEX.infer([result], BasicIndex(key)):
            raise ShapeError(f"{part} is not what {key} selects of {result}")
    return result


def _embedding(view: str) -> Derivative:
    """The derivative of a view that selects some of the elements."""
    return Derivative(
        "shape attributes",
        lambda f, dy, shape, attributes: f.apply("embed", [dy], IntoView(shape, view, attributes)),
    )


def _reshape_back(f: Operators, dy: TensorLike, shape: Shape) -> TensorLike:
    return f.reshape(dy, to=shape)


def _permute_back(f: Operators, dy: TensorLike, axes: Axes) -> TensorLike:
    return f.permute_dims(dy, axes=shapes.inverse_order(permutation(axes, dy.ndim)))


# fmt: off
INDEX = _view("index", "The part that integers and slices select", _index, _embedding("index"),
              BasicIndex, infer=_infer_index)
RESHAPE = _view("reshape", "The same elements in another shape", _reshape,
                Derivative("shape", _reshape_back), ToShape, infer=_infer_reshape,
                more=[traits.NONEXPANSIVE])
SQUEEZE = _view("squeeze", "Without some axes of extent 1", _squeeze,
                Derivative("shape", _reshape_back), AlongAxes, infer=_infer_squeeze)
EXPAND = _view("expand_dims", "With more axes of extent 1", _expand,
               Derivative("shape", _reshape_back), AlongAxes, infer=_infer_expand)
PERMUTE = _view("permute_dims", "The axes in another order", np.ndarray.transpose,
                Derivative("axes", _permute_back), Permutation, infer=_infer_permute,
                more=[traits.NONEXPANSIVE])
BROADCAST = _view("broadcast_to", "Repeated to fill a shape, without a copy", _broadcast, UNCHANGED,
                  ToShape, infer=infer_broadcast, more=[traits.FUSIBLE])
FLIP = _view("flip", "Reversed along axes", _flip,
             Derivative("axis", lambda f, dy, axis: f.flip(dy, axis=axis)), AlongAxes,
             infer=_infer_flip)
DIAGONAL = _view("diagonal", "A diagonal of each matrix", _diagonal, _embedding("diagonal"),
                 DiagonalOffset, infer=_infer_diagonal)
MAIN_DIAGONAL = _view("main_diagonal", "The elements x[i, i, ..., i]", _main_diagonal,
                      _embedding("main_diagonal"),
                      infer=lambda x: Spec((min(x.shape, default=1),), x.dtype))
define("embed", "Zeros, with values written into a view of them", _embed, _infer_embed,
       Derivative("view view_attributes", _embed_derivative), record=IntoView)
define(
    "add_slices", "Zeros, with values added to slices of them", _add_slices, _infer_add_slices,
    Derivative("keys", lambda f, dy, keys: [f.index(dy, key=key) for key in keys], of=ALL_INPUTS),
    is_variadic=True, record=IntoSlices)
# fmt: on
