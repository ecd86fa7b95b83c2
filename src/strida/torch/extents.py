"""PyTorch's symbolic sizes, which are SymPy expressions, as strida's named extents."""

import functools
import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from strida.core.dims import larger, smaller
from strida.torch.operators.table import Unsupported

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of the expression's class. PyTorch's `Mod` has no negative operands.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": lambda *operands: functools.reduce(larger, operands),
    "Min": lambda *operands: functools.reduce(smaller, operands),
    "Identity": operator.pos,
    "OpaqueUnaryFn_sqrt": lambda x: x**0.5,
    "ToFloat": lambda x: x * 1.0,
    "CeilToInt": math.ceil,
    "FloorToInt": math.floor,
    "TruncToInt": math.trunc,
    **dict.fromkeys(["CleanDiv", "FloorDiv"], operator.floordiv),
    **dict.fromkeys(["FloatPow", "Pow", "PowByNatural"], operator.pow),
    **dict.fromkeys(["FloatTrueDiv", "IntTrueDiv"], operator.truediv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
}


def evaluated(number: Any, extents: Mapping[str, int]) -> Any:
    """A number, which may be symbolic, in terms of the extents that stand for its symbols."""
    return _evaluated(number.node.expr, extents) if isinstance(number, SYMBOLIC) else number


def _evaluated(expression: Any, extents: Mapping[str, int]) -> Any:
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    if expression.is_Symbol:
        return extents[expression.name]
    if (function := FUNCTIONS.get(type(expression).__name__)) is None:
        raise Unsupported(f"it has a size of the form {type(expression).__name__}")
    return function(*(_evaluated(each, extents) for each in expression.args))


def symbols_in(value: Any) -> set[str]:
    """The names of those in a number, or in the shapes of tensors. Strides do not count."""
    if isinstance(value, torch.Tensor):
        return symbols_in(tuple(value.shape))
    if isinstance(value, tuple | list):
        return set().union(*map(symbols_in, value))
    return {each.name for each in free_symbols(value)} if isinstance(value, SYMBOLIC) else set()


def extent_name(number: Any) -> str | None:
    """The name of a lone symbol that has a value while compiling, and cannot be negative."""
    if not isinstance(number, torch.SymInt) or not (node := number.node).expr.is_Symbol:
        return None
    is_size = node.hint is not None and node.shape_env.bound_sympy(node.expr).lower >= 0
    return node.expr.name if is_size else None


def example_of(number: Any) -> int:
    """Its value in the call that is being compiled. Unlike `int`, this adds no guard."""
    example: int = number.node.hint if isinstance(number, SYMBOLIC) else number
    return example
