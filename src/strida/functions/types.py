"""Data types, conversions between them, and questions about them."""

from typing import NamedTuple, TypeAlias

import numpy as np

from strida.core import dtypes, shapes
from strida.core.device import Device
from strida.core.dtypes import PYTHON_NUMBERS, DType, DTypeLike
from strida.core.errors import ArgumentError, DTypeError
from strida.functions.placing import moved
from strida.ops.elementwise import ASTYPE
from strida.tensor.devices import as_device
from strida.tensor.eager import composite, compute
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor

__all__ = ["astype", "can_cast", "finfo", "iinfo", "isdtype", "result_type"]

# A type, the name of a kind, or a tuple of these.
Kind: TypeAlias = DTypeLike | tuple["Kind", ...]
KINDS = {
    "bool": ("bool",),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.SIGNED + dtypes.UNSIGNED,
    "real floating": dtypes.FLOATS,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMBERS + dtypes.COMPLEX,
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


@composite
def astype(
    x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True, device: Device | str | None = None
) -> Tensor:
    """x in another type. Floats are cut toward zero, and integers that do not fit wrap around."""
    if device is not None and as_device(device) is not as_tensor(x).device:
        x, dtype = as_tensor(x), dtypes.as_dtype(dtype)
        if not x.device.has_type(dtype):
            return cast(moved(x, device), dtype)
        return moved(cast(x, dtype), device)
    return compute(ASTYPE, x, dtypes.as_dtype(dtype)) if copy else cast(x, dtypes.as_dtype(dtype))


def cast(x: object, dtype: DType) -> Tensor:
    """The same without checks, and without a copy if x has that type."""
    tensor = as_tensor(x)
    return tensor if tensor.dtype == dtype else compute(ASTYPE, tensor, dtype)


def floating(x: ArrayLike) -> Tensor:
    """x in a type that is fit for averages and roots: float64 for integers, float32 for halves."""
    tensor = as_tensor(x)
    return cast(tensor, dtypes.accumulator(dtypes.inexact(tensor.dtype)))


def _type_of(value: DTypeLike | ArrayLike) -> DType:
    if isinstance(value, np.dtype | type | str):
        return dtypes.as_dtype(value)
    return as_tensor(value).dtype


@composite
def can_cast(from_: DTypeLike | ArrayLike, to: DTypeLike, /) -> bool:
    """Whether promotion may turn the first type, or array, into the second."""
    return bool(np.can_cast(_type_of(from_), dtypes.as_dtype(to)))


@composite
def result_type(*arrays_and_dtypes: DTypeLike | ArrayLike) -> DType:
    """The type that these arrays, types and Python numbers are promoted to."""
    if not arrays_and_dtypes:
        raise ArgumentError("it needs at least one array or type")
    given = [x if type(x) in PYTHON_NUMBERS else _type_of(x) for x in arrays_and_dtypes]
    return dtypes.promoted(*given)


@composite
def finfo(type: DTypeLike | ArrayLike, /) -> FloatInfo:
    """The limits of a floating-point type, or of an array's."""
    dtype = _type_of(type)
    dtypes.require(dtype, dtypes.FLOATS + dtypes.COMPLEX, "the argument")
    info = dtypes.float_info(dtype)
    limits = map(float, (info.eps, info.max, info.min, info.smallest_normal))
    return FloatInfo._make((info.bits, *limits, info.dtype))


@composite
def iinfo(type: DTypeLike | ArrayLike, /) -> IntegerInfo:
    """The limits of an integer type, or of an array's."""
    dtype = _type_of(type)
    dtypes.require(dtype, KINDS["integral"], "the argument")
    info = np.iinfo(dtype)
    return IntegerInfo(info.bits, info.max, info.min, dtype)


@composite
def isdtype(dtype: DTypeLike, kind: Kind) -> bool:
    """Whether a type is the given one, is of a named kind, or matches any of a tuple of these."""
    if isinstance(dtype, Tensor):
        raise DTypeError("it takes a type, not an array; pass x.dtype")
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if isinstance(kind, str):
        shapes.one_of(kind, tuple(KINDS), "kind")
        return dtypes.as_dtype(dtype).name in KINDS[kind]
    return dtypes.as_dtype(dtype) == dtypes.as_dtype(kind)
