"""Arithmetic on shapes that are held in tensors, as ONNX models do it.

The elements of such a tensor are known while tracing, as expressions. So operators on it are worked
out at once, and leave nothing in the graph unless the result is used as data.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from strida import ops
from strida.core import dims, dtypes
from strida.core.dims import Expression, Real
from strida.core.dims.expressions import apply
from strida.core.dtypes import Array, DType
from strida.core.spec import Shape, Spec
from strida.ops import traits
from strida.ops.attributes import Attributes
from strida.ops.failures import run_reference
from strida.ops.reductions import axes_to_reduce

# Enough for the pads of eight axes. More elements are data, and comparing them takes a guard each.
MOST_ELEMENTS = 16
TYPES = tuple(map(np.dtype, ("bool", "int32", "int64", "float32", "float64")))

ARRANGING = frozenset(["concat", "copy", "gather", "stack", "stop_gradient", "tile"])
ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": abs, "add": operator.add, "astype": operator.pos, "ceil": math.ceil,
    "divide": operator.truediv, "equal": operator.eq, "floor": math.floor,
    "floor_divide": operator.floordiv, "greater": operator.gt, "greater_equal": operator.ge,
    "less": operator.lt, "less_equal": operator.le, "maximum": max, "minimum": min,
    "multiply": operator.mul, "negative": operator.neg, "not_equal": operator.ne,
    "remainder": operator.mod, "sqrt": lambda x: apply("pow", x, 0.5), "subtract": operator.sub,
    "where": lambda condition, a, b: a if condition else b,
}  # fmt: skip
REDUCTIONS: dict[str, Callable[..., Any]] = {"max": max, "min": min, "prod": math.prod, "sum": sum}


def elements_array(elements: Iterable[Any], shape: Shape) -> Array:
    """An array of Python's numbers and expressions. `np.array` would specialise the latter."""
    return np.fromiter(elements, object).reshape(shape)


def folded(
    op: ops.Operator, inputs: Sequence[tuple[Array, DType]], attributes: Attributes
) -> tuple[Array, DType] | None:
    """The elements and the type of a result, from those of the inputs. None if it takes a node."""
    (rule, arrays) = _rule_for(op.name), [array for array, _ in inputs]
    if rule is None or dims.has_dims(attributes):
        return None
    (result,) = op.infer([Spec(array.shape, dtype) for array, dtype in inputs], attributes)
    if result.size > MOST_ELEMENTS or result.dtype not in TYPES:
        return None
    try:
        elements = rule(op.name, arrays, attributes)
        if elements is None:
            return None
        typed = [_held(element, result.dtype) for element in elements]
    except (ArithmeticError, ValueError):  # Kernels have a result where Python has none.
        return None
    return elements_array(typed, result.shape), result.dtype


@functools.cache
def _rule_for(name: str) -> Callable[..., Iterable[Any] | None] | None:
    if name in ARRANGING or name in traits.VIEW:
        return _arranged
    return _mapped if name in ELEMENTWISE else _reduced if name in REDUCTIONS else None


def _arranged(name: str, arrays: list[Array], attributes: Attributes) -> Iterable[Any] | None:
    """The operator moves each element's position, which says where to take the element from."""
    moved, indices = (arrays[:1], arrays[1:]) if name == "gather" else (arrays, [])
    if any(index.dtype == object for index in indices):
        return None
    elements: list[Any] = []
    positions = []
    for array in moved:
        positions.append(np.arange(len(elements), len(elements) + array.size).reshape(array.shape))
        elements += array.ravel().tolist()
    (picked,) = run_reference(name, [*positions, *indices], attributes)
    return [elements[position] for position in picked.ravel().tolist()]


def _mapped(name: str, arrays: list[Array], attributes: Attributes) -> Iterable[Any]:
    columns = [array.ravel().tolist() for array in np.broadcast_arrays(*arrays)]
    return map(ELEMENTWISE[name], *columns)


def _reduced(name: str, arrays: list[Array], attributes: Any) -> Iterable[Any] | None:
    (x,) = arrays
    if len(axes_to_reduce(attributes.axis, x.ndim)) != x.ndim:
        return None
    return [REDUCTIONS[name](x.ravel().tolist())]


def _held(number: Any, dtype: DType) -> Any:
    """As an element of this type. It raises OverflowError for one that would wrap around."""
    if dtype == dtypes.BOOL:
        return bool(number)
    if dtypes.is_float(dtype):
        return apply("float32", number) if dtype == dtypes.FLOAT32 else number * 1.0
    whole = math.trunc(number) if isinstance(number, float | Real) else number
    limit = 2 ** (8 * dtype.itemsize - 1)
    if not -limit <= whole < limit:
        raise OverflowError
    return whole if isinstance(whole, Expression) else int(whole)
