"""Python numbers as tensors, for the traces and devices that have no weak types."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from strida import ops
from strida.core.dtypes import PYTHON_NUMBERS, Array, DType
from strida.core.spec import stored_part
from strida.ops import elementwise, traits
from strida.ops.attributes import ToType
from strida.tensor.numbers import from_python
from strida.tensor.symbolic import Symbolic, record
from strida.tensor.tensor import Tensor, as_tensor, wrap

PYTHON_TYPES = {"b": bool, "i": int, "f": float, "c": complex}


def as_tensors(operator: ops.Operator, inputs: Sequence[object]) -> list[Tensor]:
    """A Python number, or a traced one, gets the type that an eager call would give it."""
    if operator.name not in traits.ELEMENTWISE:
        return list(map(as_tensor, inputs))
    values: list[Any] = [x if type(x) in PYTHON_NUMBERS else as_tensor(x) for x in inputs]
    given = tuple([_type_of(x) for x in values])
    if all(isinstance(kind, np.dtype) for kind in given):
        return values
    try:
        types = elementwise.operand_types(operator.name, *given)
    except TypeError:
        return list(map(as_tensor, values))  # For the shape rule to refuse.
    return [
        x if isinstance(kind, np.dtype) else _typed(x, dtype, operator.name)
        for x, kind, dtype in zip(values, given, types, strict=True)
    ]


def _type_of(x: Tensor | complex) -> DType | type:
    if not isinstance(x, Tensor):
        return type(x)
    return PYTHON_TYPES[x.dtype.kind] if isinstance(x, Symbolic) and x.is_weak else x.dtype


def _typed(number: Any, dtype: DType, op: str) -> Tensor:
    is_integer = dtype.kind in "iu"
    if not isinstance(number, Symbolic):
        # A comparison takes every integer, even one that the array's type cannot hold.
        if (
            is_integer
            and op in traits.COMPARISON
            and not np.iinfo(dtype).min <= number <= np.iinfo(dtype).max
        ):
            return wrap(np.array(np.inf if number > 0 else -np.inf))
        return wrap(from_python(number, dtype))
    if is_integer and op in traits.COMPARISON:
        dtype = number.dtype
    is_narrowed = is_integer and dtype != number.dtype
    typed: Tensor = record(
        elementwise.NARROW if is_narrowed else elementwise.ASTYPE, [number], ToType(dtype)
    )
    return typed


def snapshot(array: Array) -> Array:
    """A copy, in which values that only repeat take no room."""
    part = stored_part(array)
    if part.size > 1 and _is_uniform(part):
        part = part[(slice(1),) * part.ndim]
    copy = part.copy(order="K")
    return copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)


def _is_uniform(array: Array) -> bool:
    if array.itemsize > 8:
        return False
    bits = array.view(f"u{array.itemsize}")
    first = bits.flat[0]
    return bool(first == bits.flat[-1] == bits.flat[bits.size // 3] and (bits == first).all())
