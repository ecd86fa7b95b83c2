"""The table of operators."""

import difflib
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from strida.core.dtypes import Array
from strida.core.errors import ArgumentError
from strida.core.spec import Spec
from strida.ops.attributes import Attributes, NoAttributes
from strida.ops.traits import ELEMENTWISE, VIEW, Trait

# emit(operator, inputs, attributes) applies an operator and returns its results. Gradient
# rules are handed one, so they work on concrete and traced values alike.
Emit: TypeAlias = Callable[[str, Sequence[Any], Attributes], Any]
# rule(emit, saved, input specs, attributes) gives one gradient, or None, for each input.
GradientRule: TypeAlias = Callable[[Emit, Mapping[str, Any], Sequence[Spec], Any], tuple[Any, ...]]


@dataclass(frozen=True)
class Operator:
    """An operator's meaning, apart from any device.

    Each rule takes the inputs and the operator's attributes, which are an instance of `record`.
    """

    name: str
    summary: str
    # The shape rule, which also refuses inputs that make no sense.
    infer: Callable[[Sequence[Spec], Any], tuple[Spec, ...]]
    reference: Callable[[Sequence[Array], Any], tuple[Array, ...]]
    gradient: GradientRule | None = None
    # The keys of `saved` that the gradient rule reads: "dy", "x", "y" or "indices". Further inputs
    # and results are "x2", "y2", "dy2" and so on, and are declared under the name of the first.
    grad_needs: frozenset[str] = frozenset()
    # reads(wanted, attributes) gives the very keys that the rule reads, where that can be fewer.
    # `saved["wanted"]` then says for each input whether its gradient is wanted.
    reads: Callable[[tuple[bool, ...], Any], set[str]] | None = None
    # for_gradient(specs, attributes) may give attributes that add results for the rule to read.
    for_gradient: Callable[[Sequence[Spec], Any], Any] | None = None
    record: Callable[..., Attributes] = NoAttributes
    traits: Sequence[Trait] = ()

    def keys_read(self, wanted: tuple[bool, ...], attributes: Any) -> Container[str]:
        if self.reads:
            return self.reads(wanted, attributes)
        return _Declared(self.grad_needs)


@dataclass(frozen=True)
class _Declared:
    needs: frozenset[str]

    def __contains__(self, key: Any) -> bool:
        kind = key.rstrip("0123456789")
        return kind in self.needs or (kind == "x" and key != "x" and "indices" in self.needs)


@dataclass(frozen=True, kw_only=True)
class ArrayOperator(Operator):
    """An operator that NumPy has. Its options are the fields of its record, in order."""

    # function(*arrays, *options) is what an eager call runs on the CPU.
    function: Callable[..., Any]
    in_numpy: bool = True  # If not, `function` is only a reference, and eager calls use a kernel.
    # Two of its traits, which a tiny eager call has no time to look up.
    is_elementwise: bool = field(init=False)
    is_view: bool = field(init=False)

    def __post_init__(self) -> None:
        for name, trait in (("is_elementwise", ELEMENTWISE), ("is_view", VIEW)):
            object.__setattr__(self, name, any(own is trait for own in self.traits))


_OPERATORS: dict[str, Operator] = {}


def add(operator: Operator) -> None:
    if operator.name in _OPERATORS:
        raise ArgumentError(f"there is already an operator named {operator.name!r}")
    _OPERATORS[operator.name] = operator
    for trait in operator.traits:
        trait.add(operator.name)


def get(name: str) -> Operator:
    if name not in _OPERATORS:
        similar = ", ".join(difflib.get_close_matches(str(name), names())) or "none"
        raise ArgumentError(f"no operator is named {name!r}; similar names: {similar}")
    return _OPERATORS[name]


def array_operator(name: str) -> ArrayOperator:
    operator = get(name)
    assert isinstance(operator, ArrayOperator)
    return operator


def names() -> list[str]:
    return sorted(_OPERATORS)
