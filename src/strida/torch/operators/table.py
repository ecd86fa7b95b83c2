"""The table of rules.

A rule is a function of strida's tensors. It takes all of an operator's arguments by position, in
the order of its schema and with the defaults filled in, but for those in `UNUSED`. A keyword
parameter named `like` gets the shapes and types that PyTorch gives the results. The caller converts
the results to those types. One named `stored` gets the place of the first operand in PyTorch's
memory. A rule raises `Unsupported` to leave a node to PyTorch.
"""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from strida.core import dtypes
from strida.core.dims import Dim
from strida.core.dtypes import DType
from strida.core.spec import Spec
from strida.functions.types import cast
from strida.tensor.tensor import Tensor
from strida.transforms.gradients import vjp

F = TypeVar("F", bound=Callable[..., Any])

# How the tensors among the operands are converted first. "promoted" is to the type of the result,
# as PyTorch's arithmetic does. That and "widened" both make half types float32.
Types = Literal["promoted", "widened", "kept"]

# They only decide the metadata of the result.
UNUSED = frozenset(
    ["dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit"]
)


class Unsupported(Exception):
    """strida has a rule for an operator, but not for these arguments."""


class Stored(NamedTuple):
    """How PyTorch would hold a tensor."""

    order: tuple[int, ...] | None  # Of its axes, if it is dense from the start of its storage.
    is_input: bool  # Whether that storage is one of the graph's inputs.


class Rule(NamedTuple):
    function: Callable[..., Any]
    types: Types
    takes_like: bool
    takes_stored: bool

    def apply(
        self,
        operator: Any,
        positional: Sequence[Any],
        named: Mapping[str, Any],
        like: Any,
        **context: Stored,
    ) -> Any:
        arguments = [
            positional[n] if n < len(positional) else named.get(each.name, each.default_value)
            for n, each in enumerate(operator._schema.arguments)
            if each.name not in UNUSED
        ]
        if any(isinstance(each, complex) for each in arguments):
            raise Unsupported("it has a complex number")
        first: Spec = like[0] if isinstance(like, list) and like else like
        converted = [self._converted(x, first) for x in arguments]
        return self.function(*converted, **({"like": like} if self.takes_like else {}), **context)

    def _converted(self, x: Any, like: Spec) -> Any:
        if isinstance(x, Dim) and self.types == "promoted" and _is_small_integer(like.dtype):
            return cast(x, like.dtype)  # It wraps, as in PyTorch. strida's arithmetic would refuse.
        if self.types == "kept" or not isinstance(x, Tensor):
            return x
        return cast(x, working(like.dtype if self.types == "promoted" else x.dtype))


def _is_small_integer(dtype: DType) -> bool:
    return dtype.kind in "iu" and dtype.itemsize < 8


RULES: dict[Any, Rule] = {}


def rule(*names: str, types: Types = "widened") -> Callable[[F], F]:
    """Register a function for operators such as "relu", "add.Tensor" or "prims::iota"."""

    def register(function: F) -> F:
        parameters = inspect.signature(function).parameters
        entry = Rule(function, types, "like" in parameters, "stored" in parameters)
        RULES.update(dict.fromkeys(map(_operator, names), entry))
        return function

    return register


def _operator(name: str) -> Any:
    path = name.replace("::", ".") if "::" in name else f"aten.{name}"
    found = functools.reduce(getattr, path.split("."), torch.ops)
    return found if isinstance(found, torch._ops.OpOverload) else found.default


def working(dtype: DType) -> DType:
    """The type in which values of this type are computed."""
    return dtypes.FLOAT32 if dtypes.is_half(dtype) else dtype


def pulled_back(f: Callable[..., Tensor], dy: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
    """The gradients of f's inputs, by strida's own rules. What they do not read is never run."""
    gradients: tuple[Tensor, ...] = vjp(f, *inputs)[1](dy)
    return gradients
