"""All that changes an array. Each function checks first, so a refusal leaves it as it was."""

from typing import Any

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import PYTHON_NUMBERS, Array, DType
from strida.core.errors import (
    NUMPY_ERRORS,
    ArgumentError,
    BoundsError,
    DeviceError,
    DTypeError,
    ShapeError,
    StridaError,
    rename_culprit,
    translated,
)
from strida.core.spec import Shape
from strida.functions.arithmetic import where
from strida.functions.arranging import tile
from strida.functions.creation import asarray
from strida.functions.indexing import index, numpy_key, parsed
from strida.functions.types import astype
from strida.functions.views import permute_dims, reshape
from strida.ops.registry import ArrayOperator, array_operator
from strida.tensor import memory
from strida.tensor.eager import composite, compute_all
from strida.tensor.numbers import exactly_from_python
from strida.tensor.on_device import common_device, overwrite
from strida.tensor.stored import view_of
from strida.tensor.symbolic import Symbolic, refuse_write
from strida.tensor.tensor import (
    ArrayLike,
    Ints,
    Tensor,
    as_array,
    as_tensor,
    is_stored,
    wrap,
    writable,
)

__all__ = ["swap"]


def setitem(x: Tensor, key: object, value: object) -> None:
    try:
        _store(x, key, value)
    except StridaError as error:
        raise rename_culprit(error, "assignment") from None


def _store(x: Tensor, key: object, value: object) -> None:
    if x._view is not None:
        _store_in_storage(x, key, value)
        return
    if type(value) is Tensor and value._view is not None:
        common_device([x, value])
    target, key = writable(x), numpy_key(key)
    if type(key) is np.ndarray or (type(key) is tuple and len(key) == 1):
        key = _lone_index(key[0] if type(key) is tuple else key, target)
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


def _store_in_storage(x: Tensor, key: object, value: object) -> None:
    is_written = type(value) in PYTHON_NUMBERS or isinstance(value, list | tuple | np.generic)
    values = as_tensor(exactly_from_python(_python(value), x.dtype) if is_written else value)
    _require_room(values.dtype, x.dtype)
    common_device([x] if is_written else [x, values])
    entries = [parsed(entry) for entry in (key if isinstance(key, tuple) else (key,))]
    if not any(isinstance(entry, Tensor) for entry in entries):
        has_ellipsis = any(entry is ... for entry in entries)
        target = index(x, tuple(entries if has_ellipsis else [*entries, ...]))
        overwrite(view_of(target), _fitted(values, target.shape))
    elif x.device.is_host:
        values = values.copy()
        key = tuple(entry.copy() if is_stored(entry) else entry for entry in entries)
        with view_of(x).writing(fills=False) as array:
            assert isinstance(array, np.ndarray)
            _store(wrap(array), key, values)
    elif len(entries) == 1 and entries[0].dtype.kind == "b" and values.size == 1:
        mask = entries[0]
        if mask.shape != x.shape[: mask.ndim]:
            raise BoundsError(f"a mask of shape {mask.shape} does not fit shape {x.shape}")
        mask = asarray(mask, device=x.device) if mask.device.is_host else mask
        mask = reshape(mask, mask.shape + (1,) * (x.ndim - mask.ndim))
        overwrite(view_of(x), where(mask, astype(reshape(values, ()), x.dtype), x))
    else:
        raise DeviceError(
            f"{x.device.name} has no kernel to write at arrays of indices; "
            "write through x.on('cpu')"
        )


def _fitted(values: Tensor, shape: Shape) -> Tensor:
    """As in NumPy, a value may have more axes than its target if they have extent 1."""
    while values.ndim > len(shape) and values.shape[0] == 1:
        values = values[0, ...]
    sizes = zip(reversed(values.shape), reversed(shape), strict=False)
    if values.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ShapeError(f"a value of shape {values.shape} does not broadcast to shape {shape}")
    return values


def _python(value: object) -> object:
    return value.item() if isinstance(value, np.generic) else value


def _require_room(given: DType, dtype: DType) -> None:
    if given != dtype and dtypes.kind_rank(given) > dtypes.kind_rank(dtype):
        raise DTypeError(f"{dtype} cannot hold {given} values; convert them with astype")


def _lone_index(entry: object, target: Array) -> tuple[Any]:
    """NumPy 2.2 reads a single array of indices while it writes, even if that changes them."""
    if type(entry) is np.ndarray and np.may_share_memory(entry, target):
        return (entry.copy(),)
    return (entry,)


def _safe_from_the_write(values: Array, selected: object, target: Array) -> Array:
    """NumPy copes with a plain shift, and skips writing a view onto itself, as `x[i] += 1` does."""
    is_shift = (
        type(selected) is np.ndarray
        and memory.is_view_of(selected, target)
        and (selected.shape, selected.strides) == (values.shape, values.strides)
    )
    return values if is_shift else values.copy()


def _storable(value: object, dtype: DType) -> Array | float:
    """The value, if storing it loses no fraction and no imaginary part."""
    if type(value) is Tensor and value._host is not None:
        array = value._host
    elif (type(value) is float or type(value) is int) and dtype.kind == "f":
        return value
    elif type(value) in PYTHON_NUMBERS or isinstance(value, list | tuple | np.generic):
        return exactly_from_python(_python(value), dtype)
    else:
        array = as_array(value)
    _require_room(array.dtype, dtype)
    return array


@composite
def assign(x: Tensor, value: ArrayLike, reshape: bool = False) -> Tensor:
    if reshape and type(value) not in PYTHON_NUMBERS and not isinstance(value, np.generic):
        is_list = isinstance(value, list | tuple)
        values = (
            asarray(_storable(value, x.dtype), device=x.device) if is_list else as_tensor(value)
        )
        if values.size != x.size:
            raise ShapeError(f"shapes {values.shape} and {x.shape} differ in size")
        value = values.reshape(x.shape)
    _store(x, ..., value)
    return x


@composite
def swap(a: ArrayLike, b: ArrayLike) -> None:
    """Exchange the contents of two arrays of one size and type, in row-major order."""
    first, second = (as_tensor(x) if is_stored(x) else wrap(writable(x)) for x in (a, b))
    if first.size != second.size:
        raise ShapeError(f"shapes {first.shape} and {second.shape} differ in size")
    if first.dtype != second.dtype:
        raise DTypeError(f"types {first.dtype} and {second.dtype} differ")
    common_device([first, second])
    if _are_one(first, second):
        return
    kept = first.copy()
    first[...] = second.reshape(first.shape)
    second[...] = kept.reshape(second.shape)


def _are_one(first: Tensor, second: Tensor) -> bool:
    a, b = _outlines(first, second)
    is_same = a.__array_interface__ == b.__array_interface__
    if not is_same and memory.overlap(a, b):
        raise ArgumentError("the arrays overlap, so their contents cannot change places")
    return is_same


def _outlines(*tensors: Tensor) -> list[Array]:
    """Arrays that overlap just as the tensors do, wherever those are. Their values mean nothing."""
    starts = list(map(_address, tensors))
    spans = [np.add(start, x._strided.span()) for start, x in zip(starts, tensors, strict=True)]
    if max(low for low, _ in spans) >= min(high for _, high in spans):
        return [np.empty(1) for _ in tensors]
    base = np.min(spans)
    untouched = np.empty(np.max(spans) - base, np.uint8)
    return [x._strided.over(untouched, n - base) for n, x in zip(starts, tensors, strict=True)]


def _address(x: Tensor) -> int:
    if x._view is None:
        return x._array.ctypes.data
    x._view.require_writable()
    return x._view.storage.address() + x._view.offset


def _update(name: str, direct_kinds: str = "biufc") -> tuple[ArrayOperator, str]:
    """An operator, and the kinds of target that NumPy may write its result to directly.

    NumPy would let any value into bfloat16, whose kind is "V".
    """
    return array_operator(name), direct_kinds


_UPDATES = {
    "+=": _update("add"),
    "-=": _update("subtract"),
    "*=": _update("multiply"),
    "/=": _update("divide"),
    "//=": _update("floor_divide"),
    "%=": _update("remainder"),
    "**=": _update("pow", "fc"),  # A power of integers can fail half-way.
    "@=": _update("matmul", ""),  # A product reads each element many times.
    "&=": _update("bitwise_and"),
    "|=": _update("bitwise_or"),
    "^=": _update("bitwise_xor"),
    "<<=": _update("bitwise_left_shift"),
    ">>=": _update("bitwise_right_shift"),
}


def update(x: Tensor, symbol: str, other: ArrayLike) -> Tensor:
    """`x += other` and its like."""
    operator, direct_kinds = _UPDATES[symbol]
    if (host := x._host) is not None and host.dtype.kind in direct_kinds:
        try:
            value = other._host if isinstance(other, Tensor) else _weak(other)
            if value is not None:
                operator.function(host, value, host)
                return x
        except NUMPY_ERRORS:
            pass
    if isinstance(x, Symbolic):
        refuse_write()
    try:
        _overwrite(x, compute_all(operator, (x, other)))
    except StridaError as error:
        raise rename_culprit(error, symbol) from None
    return x


def _weak(value: object) -> object:
    return value if type(value) in PYTHON_NUMBERS else as_array(value)


def _overwrite(target: Tensor, result: Tensor) -> None:
    if result.shape != target.shape:
        raise ShapeError(f"the result has shape {result.shape}, but the target {target.shape}")
    if dtypes.kind_rank(result.dtype) > dtypes.kind_rank(target.dtype):
        raise DTypeError(
            f"the result is {result.dtype}, which the {target.dtype} target cannot hold"
        )
    _store(target, ..., result)


@composite
def permute_(x: Tensor, axes: Any) -> Tensor:
    return x._become(permute_dims(x, axes))


@composite
def reshape_(x: Tensor, shape: Any) -> Tensor:
    return x._become(reshape(x, shape))


@composite
def tile_(x: Tensor, reps: Ints) -> Tensor:
    return x._become(tile(x, reps))
