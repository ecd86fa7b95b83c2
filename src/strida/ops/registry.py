"""The table of operators."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from strida.core.dtypes import Array
from strida.core.errors import ArgumentError
from strida.core.spec import Spec
from strida.ops.attributes import Attributes, NoAttributes
from strida.ops.traits import ELEMENTWISE, VIEW, Trait

if TYPE_CHECKING:  # Gradient rules look operators up here.
    from strida.ops.derivatives import Derivative

# It takes arrays and then options, and gives an array, a NumPy number, or a tuple of arrays.
NumpyFunction: TypeAlias = Callable[..., Any]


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
    gradient: Sequence["Derivative"] = ()
    record: Callable[..., Attributes] = NoAttributes
    traits: Sequence[Trait] = ()

    @property
    def grad_needs(self) -> frozenset[str]:
        """Which of dy, x, y and indices its gradient reads."""
        return frozenset(kind for derivative in self.gradient for kind in derivative.kinds_read())


@dataclass(frozen=True, kw_only=True)
class ArrayOperator(Operator):
    """An operator that NumPy has. Its options are the fields of its record, in order."""

    # function(*arrays, *options) is what an eager call runs on the CPU.
    function: NumpyFunction
    in_numpy: bool = True  # If not, `function` is only a reference, and eager calls use a kernel.
    is_variadic: bool = False  # If so, `function` takes the arrays as one sequence.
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
        import difflib  # It is slow to import.

        similar = ", ".join(difflib.get_close_matches(str(name), names())) or "none"
        raise ArgumentError(f"no operator is named {name!r}; similar names: {similar}")
    return _OPERATORS[name]


def array_operator(name: str) -> ArrayOperator:
    operator = get(name)
    assert isinstance(operator, ArrayOperator)
    return operator


def names() -> list[str]:
    return sorted(_OPERATORS)
