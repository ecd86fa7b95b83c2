"""Functions that make tensors."""

import math
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Literal

import numpy as np

from strida.core import dtypes, shapes
from strida.core.device import Device
from strida.core.dims import Dim, Expression, has_dims, is_surely_same, larger
from strida.core.dims.scope import OPEN_TRACES
from strida.core.dtypes import PYTHON_NUMBERS, Array, DType, DTypeLike
from strida.core.errors import (
    NUMPY_ERRORS,
    ArgumentError,
    DTypeError,
    ExchangeError,
    TracingError,
    translated,
)
from strida.core.masks import refuse_masked
from strida.core.rounding import ceil_div
from strida.functions.placing import moved, on_gpu_filled
from strida.functions.types import cast
from strida.ops.arranging import COPY, POSITIONS_LIKE, STACK
from strida.ops.elementwise import ASTYPE
from strida.ops.views import BROADCAST
from strida.tensor import dlpack
from strida.tensor.devices import as_device
from strida.tensor.eager import composite, compute, compute_all
from strida.tensor.numbers import from_python
from strida.tensor.stored import borrowed_from_gpu
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_array, as_tensor, wrap

__all__ = [
    "arange", "asarray", "empty", "empty_like", "eye", "from_dlpack", "full", "full_like",
    "linspace", "ones", "ones_like", "zeros", "zeros_like",
]  # fmt: skip


@composite
def asarray(
    obj: object,
    /,
    *,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
    copy: bool | None = None,
    order: str | None = None,
) -> Tensor:
    """A tensor over an array, DLPack object, buffer or nested list, sharing memory if it can.

    With `copy=True` it never shares, and with `copy=False` it must.
    """
    if dtype is not None:
        dtype = dtypes.as_dtype(dtype)
    if OPEN_TRACES and has_dims(obj):
        tensor, shares = _stacked(obj), False
    elif isinstance(obj, list | tuple | range) or type(obj) in PYTHON_NUMBERS:
        tensor, shares = _from_list(obj, dtype), False
    elif isinstance(obj, Tensor):
        tensor, shares = obj, True
    elif type(obj) is not np.ndarray and dlpack.is_on_cuda(obj):
        tensor, shares = borrowed_from_gpu(obj), not dlpack.has_pending_flag(obj)
    else:
        array = as_array(obj)
        tensor = wrap(array.view())
        shares = array is obj or not array.flags.owndata or _is_own_memory(array, obj)
        shares = shares and not dlpack.has_pending_flag(obj)
    if dtype is not None and dtype != tensor.dtype:
        tensor, shares = compute(ASTYPE, tensor, dtype), False
    if order is not None and not _is_dense(tensor, order):
        tensor, shares = compute(COPY, tensor, order), False
    if copy is False:
        if not shares or (device is not None and as_device(device) is not tensor.device):
            kind = "Tensor" if isinstance(obj, Tensor) else type(obj).__name__
            raise ArgumentError(
                f"copy=False, but this {kind} has no memory to share in the type and order, and "
                "on the device, that are needed"
            )
    elif device is not None and (there := moved(tensor, device)) is not tensor:
        tensor, shares = there, False
    return compute(ASTYPE, tensor, tensor.dtype) if copy and shares else tensor


def _is_own_memory(array: Array, source: object) -> bool:
    """An object's `__array__` may hand out the very array that it keeps."""
    return hasattr(source, "__array__") and np.may_share_memory(array, np.asarray(source))


def _is_dense(tensor: Tensor, order: str) -> bool:
    shapes.one_of(order, ("C", "F"), "order")
    if isinstance(tensor, Symbolic):
        return False
    return tensor.size <= 1 or (tensor if order == "C" else tensor.T)._strided.is_row_major


def _from_list(items: object, dtype: DType | None) -> Tensor:
    first = items
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if not hasattr(first, "__dlpack__") or type(first) is np.ndarray:
        with suppress(TracingError):
            return wrap(from_python(items, dtype))
    return _stacked(items)


def _stacked(items: object) -> Tensor:
    """NumPy cannot read traced values, nor bfloat16 ones from other libraries."""
    if not isinstance(items, list | tuple) or not items:
        return as_tensor(items)
    stacked: Tensor = compute_all(STACK, [_stacked(item) for item in items], 0)
    return stacked


@composite
def from_dlpack(
    x: object, /, *, device: Device | str | None = None, copy: bool | None = None
) -> Tensor:
    """A tensor over the memory of another library's array."""
    if not hasattr(x, "__dlpack__"):
        raise ExchangeError(f"a {type(x).__name__} does not offer DLPack; use asarray")
    return asarray(x, device=device, copy=copy)


def _made(
    function: Callable[..., Array],
    device: Device | str | None,
    *arguments: object,
    **options: object,
) -> Tensor:
    try:
        result = wrap(function(*arguments, **options))
    except NUMPY_ERRORS as error:
        raise translated(error) from None
    return result if device is None else moved(result, device)


def _filled(
    function: Callable[..., Array],
    shape: Ints,
    dtype: DTypeLike | None,
    device: Device | str | None,
    order: str,
) -> Tensor:
    if order != "C":
        shapes.one_of(order, ("C", "F"), "order")
    is_default, dtype = dtype is None, dtypes.FLOAT64 if dtype is None else dtypes.as_dtype(dtype)
    if OPEN_TRACES and has_dims(shape):
        return compute(BROADCAST, np.array(function is _ones, dtype), shape)
    if device is not None and not (gpu := as_device(device)).is_host:
        dtype = dtypes.FLOAT32 if is_default and not gpu.has_type(dtype) else dtype
        return on_gpu_filled(np.array(function is _ones, dtype), shapes.as_shape(shape), order, gpu)
    try:
        return wrap(function(shape, dtype, order))
    except NUMPY_ERRORS as error:
        raise translated(error, f"the shape is {shapes.as_shape(shape)}") from None


def _ones(shape: Ints, dtype: DType, order: Literal["C", "F"]) -> Array:
    array = np.empty(shape, dtype, order)
    array.fill(1)
    return array


@composite
def empty(
    shape: Ints,
    *,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
    order: str = "C",
) -> Tensor:
    """A tensor whose elements are not set."""
    return _filled(np.empty, shape, dtype, device, order)


@composite
def zeros(
    shape: Ints,
    *,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
    order: str = "C",
) -> Tensor:
    return _filled(np.zeros, shape, dtype, device, order)


@composite
def ones(
    shape: Ints,
    *,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
    order: str = "C",
) -> Tensor:
    return _filled(_ones, shape, dtype, device, order)


@composite
def full(
    shape: Ints,
    fill_value: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
    order: str = "C",
) -> Tensor:
    """A tensor of one value, or of an array that broadcasts to the shape."""
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if type(fill_value) in PYTHON_NUMBERS:
        value = from_python(fill_value, dtype)
        if OPEN_TRACES and has_dims(shape):
            return compute(BROADCAST, value, shape)
        result = _filled(np.empty, shape, value.dtype, device, order)
        result[...] = value
        return result
    values = asarray(fill_value, dtype=dtype, device=device)
    return compute(COPY, compute(BROADCAST, values, shape), order)


def _like(
    function: Callable[..., Array],
    x: ArrayLike,
    dtype: DTypeLike | None,
    device: Device | str | None,
) -> Tensor:
    x = as_tensor(x)
    order = "F" if x.order == "F" else "C"
    return _filled(
        function, x.shape, x.dtype if dtype is None else dtype, device or x._peer_device, order
    )


@composite
def empty_like(
    x: ArrayLike, /, *, dtype: DTypeLike | None = None, device: Device | str | None = None
) -> Tensor:
    return _like(np.empty, x, dtype, device)


@composite
def zeros_like(
    x: ArrayLike, /, *, dtype: DTypeLike | None = None, device: Device | str | None = None
) -> Tensor:
    return _like(np.zeros, x, dtype, device)


@composite
def ones_like(
    x: ArrayLike, /, *, dtype: DTypeLike | None = None, device: Device | str | None = None
) -> Tensor:
    return _like(_ones, x, dtype, device)


@composite
def full_like(
    x: ArrayLike,
    /,
    fill_value: ArrayLike,
    *,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
) -> Tensor:
    x = as_tensor(x)
    dtype, order = x.dtype if dtype is None else dtype, "F" if x.order == "F" else "C"
    if device is None and type(fill_value) not in PYTHON_NUMBERS:
        fill_value = asarray(fill_value, dtype=dtype)
        if fill_value._peer_device is x._peer_device:  # A traced value cannot be told to move.
            return full(x.shape, fill_value, order=order)
    return full(x.shape, fill_value, dtype=dtype, device=device or x._peer_device, order=order)


def _number(value: object, role: str) -> Any:
    if type(value) in PYTHON_NUMBERS or isinstance(value, Expression):
        return value
    if isinstance(value, Tensor | np.generic | np.ndarray) and not value.ndim:
        refuse_masked(value)
        return value.item()
    raise DTypeError(f"{role} must be a number, not {value!r}")


@composite
def arange(
    start: ArrayLike,
    /,
    stop: ArrayLike | None = None,
    step: ArrayLike = 1,
    *,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
) -> Tensor:
    """start, start + step and so on, up to but without stop. One argument is the stop."""
    start, stop = (0, start) if stop is None else (start, stop)
    first, end, by = _number(start, "start"), _number(stop, "stop"), _number(step, "step")
    if by == 0:
        raise ArgumentError("step must not be zero")
    are_whole = all(type(number) in (int, Dim) for number in (first, end, by))
    if dtype is None:
        dtype = dtypes.INT64 if are_whole else dtypes.FLOAT64
    dtype = dtypes.as_dtype(dtype)
    if has_dims((first, end, by)):
        return _traced_range(first, end, by, dtype)
    if dtypes.is_half(dtype):  # Steps taken in a half type would drift.
        return moved(cast(_made(np.arange, None, first, end, by), dtype), device)
    if are_whole and dtype.kind in "iu" and (values := range(first, end, by)):
        from_python(values[-1], dtype)
    return _made(np.arange, device, first, end, by, dtype)


def _traced_range(first: Any, end: Any, by: Any, dtype: DType) -> Tensor:
    """For bounds that follow from symbolic extents."""
    are_whole = all(type(number) in (int, Dim) for number in (first, end, by))
    count = ceil_div(end - first, by) if are_whole else math.ceil((end - first) / by)
    shape = (larger(count, 0),)
    steps = compute(POSITIONS_LIKE, compute(BROADCAST, np.array(False), shape), dtypes.INT64)
    values = steps if is_surely_same(by, 1) else steps * by
    return cast(values if is_surely_same(first, 0) else values + first, dtype)


@composite
def linspace(
    start: ArrayLike,
    stop: ArrayLike,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
    endpoint: bool = True,
) -> Tensor:
    """`num` evenly spaced numbers."""
    ends = _number(start, "start"), _number(stop, "stop")
    start, stop = (float(end) if isinstance(end, int) else end for end in ends)
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    return _made(np.linspace, device, start, stop, shapes.as_int(num, "num"), endpoint, dtype=dtype)


@composite
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: Device | str | None = None,
    order: str = "C",
) -> Tensor:
    """Ones on the k-th diagonal above the main one, and zeros elsewhere."""
    shape = (n_rows, n_rows if n_cols is None else n_cols)
    if OPEN_TRACES and has_dims((shape, k)):
        rows, columns = shapes.as_shape(shape)
        is_on_diagonal = arange(rows)[:, None] + k == arange(columns)
        return cast(is_on_diagonal, dtypes.FLOAT64 if dtype is None else dtypes.as_dtype(dtype))
    result = _filled(np.zeros, shape, dtype, None, order)
    rows, columns = result.shape
    if -rows < shapes.as_int(k, "k") < columns:
        diagonal = result._array.diagonal(k)
        diagonal.flags.writeable = True
        diagonal[...] = 1
    return moved(result, device)
