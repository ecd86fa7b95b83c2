"""Python's numbers, and lists of them, as arrays."""

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import PYTHON_NUMBERS, Array, DType
from strida.core.errors import DTypeError, StridaError
from strida.core.masks import refuse_masked
from strida.tensor import memory
from strida.tensor.tensor import as_array


def from_python(numbers: object, dtype: DType | None) -> Array:
    """Unlike a cast, this refuses an integer that does not fit."""
    if dtype is None and type(numbers) is int and not -(2**63) <= numbers < 2**64:
        raise DTypeError(f"{numbers} is too large for any integer type")
    if dtype is None:
        return as_array(numbers)
    if type(numbers) not in PYTHON_NUMBERS:
        refuse_masked(numbers)
    try:
        array = np.asarray(numbers, dtype)
    except StridaError:
        raise
    except (OverflowError, TypeError, ValueError) as error:
        memory.borrow(numbers)  # A ragged list has an error of its own.
        kind = type(numbers).__name__
        raise DTypeError(f"cannot convert this {kind} to {dtype}: {error}") from None
    return array


def exactly_from_python(numbers: object, dtype: DType) -> Array:
    """Written numbers have no type of their own, so 2.0 may go into an integer, but 2.5 not."""
    if type(numbers) is int and dtype.kind != "b":
        return from_python(numbers, dtype)
    natural = as_array(numbers)
    if dtypes.kind_rank(dtype) >= max(dtypes.kind_rank(natural.dtype), 2):
        return natural.astype(dtype, copy=False)
    stored = from_python(numbers, dtype)
    if not np.array_equal(stored, natural):
        raise DTypeError(f"{dtype} cannot hold {numbers!r:.80}")
    return stored
