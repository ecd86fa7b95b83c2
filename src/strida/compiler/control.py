"""The attributes and shape rules of the operators that hold subgraphs.

A subgraph sees nothing of the graph around it. The outer values that it reads, its *captures*, are
the node's last inputs, and the last inputs of each of the node's subgraphs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strida.compiler.ir import Function
from strida.core import dtypes, limits
from strida.core.dims import Dim
from strida.core.errors import ArgumentError, DTypeError, ShapeError
from strida.core.spec import Spec

CARRY_CHANGED = "the step must keep the carry, but turns {} into {}"


class Cond(NamedTuple):
    """The inputs are a predicate and then the captures. Each branch takes the captures."""

    if_true: Function
    if_false: Function


class While(NamedTuple):
    """The inputs are the carried values and then the captures. Both subgraphs take them all.

    The body gives the next carried values, and the node gives the last ones.
    """

    condition: Function
    body: Function


class Scan(NamedTuple):
    """The inputs are the carried values, the scanned ones, and then the captures.

    The body takes them all, with one slice along the first axis for each scanned value. It gives
    the next carried values, and then one slice of each stacked result. The node gives the last
    carried values, and then the stacked results.
    """

    body: Function
    length: int  # The number of iterations, which may be 0.
    carried: int  # How many of the inputs are carried.
    scanned: int


def subgraphs(attributes: object) -> dict[str, Function]:
    """The subgraphs in any node's attributes, by the names of their fields."""
    if not isinstance(attributes, Cond | While | Scan):
        return {}
    fields = attributes._asdict().items()
    return {name: value for name, value in fields if isinstance(value, Function)}


def require_predicate(spec: Spec) -> None:
    if spec.size != 1:
        raise ShapeError(f"the condition must be a single bool, but has shape {spec.shape}")
    if spec.dtype != dtypes.BOOL:
        raise DTypeError(f"the condition must be a bool, not {spec.dtype}; compare it with 0")


def _results_of(function: Function, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
    if [value.spec for value in function.inputs] != list(inputs):
        raise ShapeError(f"a subgraph takes {function.inputs}, not {inputs}")
    return tuple(value.spec for value in function.outputs)


def require_same(first: Sequence[Spec], second: Sequence[Spec], problem: str) -> None:
    if tuple(first) != tuple(second):
        same_shapes = [spec.shape for spec in first] == [spec.shape for spec in second]
        listed = (", ".join(map(str, specs)) for specs in (first, second))
        raise (DTypeError if same_shapes else ShapeError)(problem.format(*listed))


def infer_cond(inputs: Sequence[Spec], branches: Cond) -> tuple[Spec, ...]:
    require_predicate(inputs[0])
    first, second = (_results_of(branch, inputs[1:]) for branch in branches)
    require_same(first, second, "the branches must agree, but give {} and {}")
    if not first:
        raise ShapeError("the branches must return at least one array")
    return first


def infer_while(inputs: Sequence[Spec], functions: While) -> tuple[Spec, ...]:
    (test,), state = (_results_of(function, inputs) for function in functions)
    require_predicate(test)
    require_same(inputs[: len(state)], state, "the body must keep the state, but turns {} into {}")
    if not state:
        raise ShapeError("the state must hold at least one array")
    return state


def scan_results(inputs: Sequence[Spec], attributes: Scan) -> tuple[Spec, ...]:
    body, length, carried, scanned = attributes
    counts = (length, carried, scanned)
    if any(type(n) not in (int, Dim) or n < 0 for n in counts) or carried + scanned > len(inputs):
        raise ArgumentError(f"the counts {counts} do not fit its {len(inputs)} inputs")
    if length > limits.MOST_SCAN_STEPS:
        raise ShapeError(f"it has {length} steps, and the limit is 2**56")
    xs = inputs[carried : carried + scanned]
    if any(x.shape[:1] != (length,) for x in xs):
        raise ShapeError(f"it has {length} steps, but scans {', '.join(map(str, xs))}")
    slices = [Spec(x.shape[1:], x.dtype) for x in xs]
    results = _results_of(body, [*inputs[:carried], *slices, *inputs[carried + scanned :]])
    require_same(inputs[:carried], results[:carried], CARRY_CHANGED)
    return *results[:carried], *(Spec((length, *y.shape), y.dtype) for y in results[carried:])


def infer_scan(inputs: Sequence[Spec], attributes: Scan) -> tuple[Spec, ...]:
    if not (results := scan_results(inputs, attributes)):
        raise ShapeError("the step must return at least one array")
    return results
