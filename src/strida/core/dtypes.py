"""Data types. They are NumPy's own dtype objects, with bfloat16 from ml_dtypes."""

import math
from typing import Any, TypeAlias

import numpy as np

from strida.core.errors import DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]
Number: TypeAlias = int | float

SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
NUMBERS = SIGNED + UNSIGNED + FLOATS
ORDERED = ("bool", *NUMBERS)


def bfloat16() -> DType:
    import ml_dtypes  # Slow to import, so only programs that use the type pay for it.

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_float(dtype: DType) -> bool:
    return dtype.name in FLOATS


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

    Fractions and huge floats, such as 0.1 or 1e20, are rounded as the data was when it was
    stored. A whole number must survive: -9999 in float16 would stand for -10000.
    """
    if is_float(dtype):
        return _held_as_float(number, dtype, role)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if not low <= number <= high or number != int(number):
        raise DTypeError(
            f"{role}={number} does not fit {dtype}, which holds whole numbers from {low} to {high}"
        )
    return int(number)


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
