"""Data types. They are NumPy's own dtype objects, with bfloat16 from ml_dtypes."""

import math
from typing import Any, TypeAlias

import numpy as np

from strida.core.errors import DTypeError, blame

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]
DTypeLike: TypeAlias = DType | type | str
Number: TypeAlias = int | float

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = SIGNED + UNSIGNED + FLOATS
ORDERED = ("bool", *NUMBERS)
COMPLEX = ("complex64", "complex128")
ALL = ORDERED + COMPLEX

BOOL = np.dtype("bool")
INT64 = np.dtype("int64")
FLOAT32 = np.dtype("float32")
FLOAT64 = np.dtype("float64")

# Python's numbers are weakly typed: they take the type of the array beside them where they can.
PYTHON_NUMBERS = frozenset({bool, int, float, complex})
# Looking up a dtype's name takes longer than a small operation does.
_USUAL = frozenset(np.dtype(name) for name in ALL if name != "bfloat16")
_BFLOAT_CODE = "E"


def bfloat16() -> DType:
    import ml_dtypes  # Slow to import, so only programs that use the type pay for it.

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype.char == _BFLOAT_CODE


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def is_supported(dtype: DType) -> bool:
    return dtype in _USUAL or dtype.name in ALL


def accumulator(dtype: DType) -> DType:
    """The type in which values of this one are summed or multiplied."""
    return FLOAT32 if is_half(dtype) else dtype


def inexact(dtype: DType) -> DType:
    """The type of a mean of such values."""
    return FLOAT64 if dtype.kind in "biu" else dtype


def promoted(*types_and_numbers: Any) -> DType:
    """As `np.result_type`, but bfloat16 follows the rules that its arithmetic does."""
    types = [value for value in types_and_numbers if isinstance(value, np.dtype)]
    if all(dtype.kind != "V" for dtype in types):
        return np.result_type(*types_and_numbers)
    total: Array = np.zeros(1, bfloat16())
    for value in types_and_numbers:
        total = total + (np.zeros(1, value) if isinstance(value, np.dtype) else type(value)())
    result: DType = total.dtype
    return result


def float_info(dtype: DType) -> Any:
    if dtype.kind != "V":
        return np.finfo(dtype)
    import ml_dtypes

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def kind_rank(dtype: DType) -> int:
    """Bool, integer, real, complex. A cast to a lower rank drops part of each value's meaning."""
    return {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)


def as_dtype(value: Any) -> DType:
    if isinstance(value, np.dtype) and value in _USUAL:
        return value
    try:
        dtype = bfloat16() if isinstance(value, str) and value == "bfloat16" else np.dtype(value)
    except (TypeError, ValueError, SyntaxError):  # NumPy parses a name with a comma as Python.
        dtype = None
    if dtype is None or value is None or not is_supported(dtype):
        raise DTypeError(f"dtype must be one of {', '.join(ALL)}, not {value!r}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def optional_dtype(value: object, function: str) -> DType | None:
    if value is None:
        return None
    with blame(function):
        return as_dtype(value)


def require(dtype: DType, allowed: tuple[str, ...], role: str) -> None:
    if dtype.name not in allowed:
        raise DTypeError(f"{role} has type {dtype}, but must be one of {', '.join(allowed)}")


def as_number(value: Any, role: str) -> Number:
    is_numpy_scalar = isinstance(value, np.generic | np.ndarray) and not value.ndim
    number = value.item() if is_numpy_scalar else value
    if not isinstance(number, int | float):
        raise DTypeError(f"{role} must be a number, not {value!r}")
    # A NaN equals no other, so keys that hold one match only if it is the very same object.
    return math.nan if number != number else number


def held_as(number: Number, dtype: DType, role: str) -> Number:
    """`number` as an array of `dtype` would store it, or an error if it would be another number.

    Fractions and huge floats, such as 0.1 or 1e20, are rounded as the data was when it was stored.
    A whole number must survive: -9999 in float16 would stand for -10000.
    """
    if is_float(dtype):
        return _held_as_float(number, dtype, role)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= number <= high or number != int(number):
        raise DTypeError(
            f"{role}={number} does not fit {dtype}, which holds whole numbers from {low} to {high}"
        )
    return int(number)


def neighbours(number: Number, dtype: DType) -> tuple[Number, Number]:
    """The nearest values of `dtype` below and above one of its own.

    At an end of the type's range, both are the one neighbour that there is.
    """
    if is_float(dtype):
        with np.errstate(over="ignore"):
            ends = np.nextafter(np.array(number, dtype), np.array([-math.inf, math.inf], dtype))
        candidates: list[Number] = [end for end in map(float, ends) if math.isfinite(end)]
    else:
        info = np.iinfo(dtype)
        candidates = [n for n in (number - 1, number + 1) if info.min <= n <= info.max]
    return candidates[0], candidates[-1]


def _held_as_float(number: Number, dtype: DType, role: str) -> float:
    if number != number or abs(number) == math.inf:
        return float(number)
    stored = math.inf
    if abs(number) <= float(np.finfo(np.float64).max):
        with np.errstate(over="ignore", under="ignore"):
            stored = float(np.array(float(number)).astype(dtype))
    whole = abs(number) < 2**53 and number == int(number)
    if stored != number and (whole or stored == 0 or math.isinf(stored)):
        raise DTypeError(f"{role}={number} does not fit {dtype}, which would store it as {stored}")
    return stored
