"""Gives `Tensor` its operators and methods, which are the functions of the other modules."""

from collections.abc import Callable
from typing import Any

import numpy as np

from strida import ops
from strida.core.dtypes import PYTHON_NUMBERS
from strida.functions import (
    arithmetic,
    arranging,
    indexing,
    products,
    protocols,
    reductions,
    sequences,
    types,
    views,
    writing,
)
from strida.tensor import placing
from strida.tensor.tensor import Tensor

# Python's name: (the operator's, its symbol)
ARITHMETIC = {
    "add": ("add", "+"),
    "sub": ("subtract", "-"),
    "mul": ("multiply", "*"),
    "truediv": ("divide", "/"),
    "floordiv": ("floor_divide", "//"),
    "mod": ("remainder", "%"),
    "pow": ("pow", "**"),
    "matmul": ("matmul", "@"),
    "and": ("bitwise_and", "&"),
    "or": ("bitwise_or", "|"),
    "xor": ("bitwise_xor", "^"),
    "lshift": ("bitwise_left_shift", "<<"),
    "rshift": ("bitwise_right_shift", ">>"),
}
COMPARISONS = {
    "eq": arithmetic.equal,
    "ne": arithmetic.not_equal,
    "lt": arithmetic.less,
    "le": arithmetic.less_equal,
    "gt": arithmetic.greater,
    "ge": arithmetic.greater_equal,
}
REDUCTIONS = ("all", "any", "argmax", "argmin", "max", "mean", "min", "prod", "std", "sum", "var")

_USUAL = PYTHON_NUMBERS | {Tensor, np.ndarray}


def _is_operand(value: Any) -> bool:
    """Anything else gets its own turn at the operator, and `x == None` is False."""
    is_data = isinstance(value, list | tuple | int | float | np.generic | memoryview)
    return is_data or hasattr(value, "__dlpack__")


def _forward(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Any]:
    def method(x: Tensor, other: Any, /) -> Any:
        return function(x, other) if type(other) in _USUAL or _is_operand(other) else NotImplemented

    return method


def _reflected(function: Callable[[Any, Any], Tensor]) -> Callable[[Tensor, Any], Any]:
    def method(x: Tensor, other: Any, /) -> Any:
        return function(other, x) if type(other) in _USUAL or _is_operand(other) else NotImplemented

    return method


def _reshape(x: Tensor, *shape: Any) -> Tensor:
    """As `strida.reshape`; the shape may also be given as separate extents."""
    return views.reshape(x, shape[0] if len(shape) == 1 else shape)


def _squeeze(x: Tensor, axis: Any = None) -> Tensor:
    return views.squeeze(x, axis)


def _contains(x: Tensor, value: Any) -> bool:
    return bool(reductions.any(arithmetic.equal(x, value)))


def _assignable(view: Callable[[Tensor], Any]) -> property:
    """`x.T += 1` ends by assigning to `x.T`."""

    def assign(x: Tensor, value: Any) -> None:
        view(x)[...] = value

    return property(view, assign)


def _members() -> dict[str, Any]:
    members: dict[str, Any] = {
        "T": _assignable(views.transpose),
        "mT": _assignable(views.matrix_transpose),
        "real": _assignable(arithmetic.real),
        "imag": _assignable(arithmetic.imag),
        "flat": _assignable(sequences.Flat),
        "assign": writing.assign,
        "astype": types.astype,
        "copy": arranging.copy,
        "permute_": writing.permute_,
        "reshape": _reshape,
        "reshape_": writing.reshape_,
        "squeeze": _squeeze,
        "subtensors": sequences.subtensors,
        "tile_": writing.tile_,
        "on": placing.on,
        "sync": placing.sync,
        "to_device": placing.to_device,
        "transpose_": writing.transpose_,
        "__abs__": arithmetic.abs,
        "__invert__": arithmetic.bitwise_invert,
        "__neg__": arithmetic.negative,
        "__pos__": arithmetic.positive,
        "__contains__": _contains,
        "__getitem__": indexing.getitem,
        "__setitem__": writing.setitem,
        "__array_function__": protocols.array_function,
        "__array_namespace__": protocols.array_namespace,
        "__array_ufunc__": protocols.array_ufunc,
        "__torch_function__": classmethod(protocols.torch_function),
        "__copy__": lambda x: types.astype(x, x.dtype),
        "__deepcopy__": lambda x, memo: types.astype(x, x.dtype),
        "__reduce__": protocols.reduce_for_pickle,
    }
    members |= {name: getattr(reductions, name) for name in REDUCTIONS}
    members |= {f"__{name}__": _forward(function) for name, function in COMPARISONS.items()}
    for name, (operator, symbol) in ARITHMETIC.items():
        function = products.matmul if name == "matmul" else getattr(arithmetic, operator)
        members[f"__{name}__"] = _forward(function)
        members[f"__r{name}__"] = _reflected(function)
        members[f"__i{name}__"] = writing.in_place(
            ops.registry.array_operator(operator), f"{symbol}="
        )
    return members


for _name, _member in _members().items():
    setattr(Tensor, _name, _member)
