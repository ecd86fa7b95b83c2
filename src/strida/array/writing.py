"""All that changes an array. Each function checks first, so a refusal leaves it as it was."""

from collections.abc import Callable
from typing import Any

import numpy as np

from strida.array import memory
from strida.array.arranging import tile
from strida.array.creation import exactly_from_python
from strida.array.eager import composite, compute_all
from strida.array.indexing import index, numpy_key, parsed
from strida.array.tensor import Tensor, as_array, writable
from strida.array.views import permute_dims, reshape, transpose
from strida.core import dtypes
from strida.core.dtypes import PYTHON_NUMBERS, Array, DType
from strida.core.errors import (
    NUMPY_ERRORS,
    ArgumentError,
    DTypeError,
    ShapeError,
    StridaError,
    rename_culprit,
    translated,
)
from strida.ops.registry import ArrayOperator

__all__ = ["swap"]


def setitem(x: Tensor, key: Any, value: Any) -> None:
    try:
        _store(x, numpy_key(key), value)
    except StridaError as error:
        raise rename_culprit(error, "assignment") from None


def _store(x: Tensor, key: Any, value: Any) -> None:
    target = writable(x)
    values = _storable(value, target.dtype)
    try:
        if type(values) is np.ndarray and np.may_share_memory(target, values):
            values = _safe_from_the_write(values, target[key], target)
        target[key] = values
    except NUMPY_ERRORS as error:
        selected = index(x, key)  # If the key is at fault, this says how.
        if isinstance(error, IndexError):  # The key holds arrays that only strida can read.
            entries = map(parsed, key if isinstance(key, tuple) else (key,))
            target[numpy_key(tuple(entries))] = np.array(values)
        elif isinstance(error, TypeError | ValueError):
            raise ShapeError(
                f"a value of shape {np.shape(values)} does not broadcast to shape {selected.shape}"
            ) from None
        else:
            raise translated(error) from None


def _safe_from_the_write(values: Array, selected: Any, target: Array) -> Array:
    """NumPy copes with a plain shift, and skips writing a view onto itself, as `x[i] += 1` does."""
    is_shift = (
        type(selected) is np.ndarray
        and memory.is_view_of(selected, target)
        and (selected.shape, selected.strides) == (values.shape, values.strides)
    )
    return values if is_shift else values.copy()


def _storable(value: Any, dtype: DType) -> Any:
    """The value, if storing it loses no fraction and no imaginary part."""
    if type(value) is Tensor:
        array = value._array
    elif type(value) in (float, int) and dtype.kind == "f":
        return value
    elif type(value) in PYTHON_NUMBERS or isinstance(value, list | tuple | np.generic):
        return exactly_from_python(value.item() if isinstance(value, np.generic) else value, dtype)
    else:
        array = as_array(value)
    if array.dtype != dtype and dtypes.kind_rank(array.dtype) > dtypes.kind_rank(dtype):
        raise DTypeError(f"{dtype} cannot hold {array.dtype} values; convert them with astype")
    return array


@composite
def assign(x: Tensor, value: Any, reshape: bool = False) -> Tensor:
    """Overwrite every element with a value that broadcasts, and return x.

    With `reshape`, any array of equal size will do; its elements are taken in row-major order.
    """
    if reshape and type(value) not in PYTHON_NUMBERS and not isinstance(value, np.generic):
        values = np.asarray(_storable(value, x.dtype))
        if values.size != x.size:
            raise ShapeError(f"shapes {values.shape} and {x.shape} differ in size")
        value = values.reshape(x.shape)
    _store(x, ..., value)
    return x


@composite
def swap(a: Any, b: Any) -> None:
    """Exchange the contents of two arrays of one size and type, in row-major order."""
    first, second = writable(a), writable(b)
    if first.size != second.size:
        raise ShapeError(f"shapes {first.shape} and {second.shape} differ in size")
    if first.dtype != second.dtype:
        raise DTypeError(f"types {first.dtype} and {second.dtype} differ")
    if first.__array_interface__ == second.__array_interface__:
        return
    if memory.overlap(first, second):
        raise ArgumentError("the arrays overlap, so their contents cannot change places")
    kept = first.copy()
    first[...] = second.reshape(first.shape)
    second[...] = kept.reshape(second.shape)


def in_place(operator: ArrayOperator, symbol: str) -> Callable[[Tensor, Any], Tensor]:
    """The method for `x += y` and its like."""
    # A power of integers can fail half-way, and a product reads each element many times.
    # NumPy would let any value into bfloat16, whose kind is "V".
    direct_kinds = (
        "" if not operator.is_elementwise else "fc" if operator.name == "pow" else "biufc"
    )
    function = operator.function

    def method(x: Tensor, other: Any) -> Tensor:
        if type(x) is Tensor and x._array.dtype.kind in direct_kinds:
            try:
                value = other._array if type(other) is Tensor else _weak(other)
                function(x._array, value, x._array)
                return x
            except NUMPY_ERRORS:
                pass
        try:
            _overwrite(writable(x), as_array(compute_all(operator, (x, other))))
        except StridaError as error:
            raise rename_culprit(error, symbol) from None
        return x

    return method


def _weak(value: Any) -> Any:
    return value if type(value) in PYTHON_NUMBERS else as_array(value)


def _overwrite(target: Array, result: Array) -> None:
    if result.shape != target.shape:
        raise ShapeError(f"the result has shape {result.shape}, but the target {target.shape}")
    if dtypes.kind_rank(result.dtype) > dtypes.kind_rank(target.dtype):
        raise DTypeError(
            f"the result is {result.dtype}, which the {target.dtype} target cannot hold"
        )
    target[...] = result


def _become(x: Tensor, result: Tensor) -> Tensor:
    """Earlier views of x keep the memory that they had."""
    x._array, x._is_view = as_array(result), x.is_view and result.is_view
    return x


@composite
def permute_(x: Tensor, axes: Any, *more: int) -> Tensor:
    """Put x's own axes in another order. No element moves."""
    return _become(x, permute_dims(x, (axes, *more) if more else axes))


def transpose_(x: Tensor) -> Tensor:
    """Reverse x's own axes. No element moves."""
    return _become(x, transpose(x))


@composite
def reshape_(x: Tensor, shape: Any, *more: int) -> Tensor:
    """Give x itself another shape. It moves to new memory only if its strides demand that."""
    return _become(x, reshape(x, (shape, *more) if more else shape))


@composite
def tile_(x: Tensor, reps: Any) -> Tensor:
    """Replace x by its tiling, in new memory."""
    return _become(x, tile(x, reps))
