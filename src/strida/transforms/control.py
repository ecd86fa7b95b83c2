"""Branches and loops that depend on traced values."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from strida import compiler, ops
from strida.compiler import control
from strida.compiler.control import Cond, Scan, While
from strida.compiler.ir import Builder, Function, Value
from strida.core import shapes
from strida.core.dims.substitution import distinct
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, DTypeError, ShapeError, blame
from strida.core.spec import Spec
from strida.functions.arranging import copy, stack
from strida.functions.creation import asarray
from strida.functions.types import cast
from strida.ops import registry
from strida.ops.attributes import Attributes
from strida.ops.derivatives import ALL_INPUTS, Derivative, Gradients
from strida.ops.emitting import Operators
from strida.tensor.devices import CPU
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Tensor
from strida.transforms import trees
from strida.transforms.gradients import vjp
from strida.transforms.recorder import Traced
from strida.transforms.scan_gradient import SCAN_DERIVATIVE
from strida.transforms.side_effects import without_outer_writes
from strida.transforms.subgraphs import (
    FlatTree,
    LeafType,
    Subgraph,
    emit_all,
    emit_scan,
    find_traced,
    replay,
    with_all_captures,
)

__all__ = ["cond", "scan", "while_loop"]

# Each is arrays and numbers, in any nesting of lists, tuples, dicts and dataclasses.
Result = TypeVar("Result")
State = TypeVar("State")


def cond(
    predicate: ArrayLike,
    if_true: Callable[..., Result],
    if_false: Callable[..., Result],
    *operands: object,
) -> Result:
    """`if_true(*operands)` or `if_false(*operands)`. Only the chosen one runs.

    In a graph both are traced, and must give results of the same structure, shapes and types.
    """
    with blame("cond"):
        test = _checked_predicate(predicate)
        if not (callable(if_true) and callable(if_false)):
            raise DTypeError("the branches must be functions; to choose between arrays, use where")
    if not isinstance(test, Symbolic):
        return (if_true if test else if_false)(*operands)
    if_true, if_false = (without_outer_writes(f, "cond") for f in (if_true, if_false))
    leaves, structure = trees.flatten(operands)
    # Each branch gets lists and dicts of its own, which it may change.
    first = Subgraph(lambda: if_true(*trees.unflatten(structure, leaves)), [])
    second = Subgraph(
        lambda: if_false(*trees.unflatten(structure, leaves)), [], first, "cond: if_false's result"
    )
    types = list(map(LeafType.joined, first.types, second.types))
    captured, branches = with_all_captures([first.giving(types), second.giving(types)])
    result: Result = first.rebuilt(emit_all("cond", [test, *captured], Cond(*branches)), types)
    return result


def while_loop(
    condition: Callable[[State], ArrayLike], body: Callable[[State], State], state: State
) -> State:
    """`while condition(state): state = body(state)`, and then the state.

    In a graph the body is traced once, and must keep the state's structure, shapes and types.
    """
    while not any(isinstance(leaf, Traced) for leaf in trees.flatten(state)[0]):
        test = _loop_test(condition, state)
        if isinstance(test, Symbolic):
            break
        if not test:
            return state
        state = body(state)
    condition, body = (without_outer_writes(f, "while_loop") for f in (condition, body))
    start = FlatTree(state)

    def trace(types: list[LeafType]) -> Subgraph:
        return Subgraph(lambda *xs: body(start.rebuilt(xs)), types, start, "while_loop: the state")

    step, types = _settled(trace, start.types)
    check = Subgraph(lambda *xs: _loop_test(condition, start.rebuilt(xs)), types)
    captured, functions = with_all_captures([check, step.giving(types)])
    results = emit_all("while_loop", [*_converted(start, types), *captured], While(*functions))
    state = start.rebuilt(results, types)
    return state


def _settled(
    trace: Callable[[list[LeafType]], Subgraph], types: list[LeafType]
) -> tuple[Subgraph, list[LeafType]]:
    """Trace a body until each Python number that it carries has the type that it gives back."""
    while True:
        body = trace(types)
        types, before = list(map(LeafType.adapted_to, types, body.types)), types
        if types == before:
            return body, types


def _converted(tree: FlatTree, types: Sequence[LeafType]) -> list[Tensor]:
    return [cast(x, each.spec.dtype) for x, each in zip(tree.leaves, types, strict=True)]


def _loop_test(condition: Callable[[State], ArrayLike], state: State) -> Tensor:
    result = condition(state)
    with blame("while_loop"):
        return _checked_predicate(result)


def _checked_predicate(predicate: ArrayLike) -> Tensor:
    test = asarray(predicate)
    control.require_predicate(Spec(test.shape, test.dtype))
    return test


def scan(
    step: Callable[[State, Any], tuple[State, Result]],
    carry: State,
    xs: object = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[State, Result]:
    """`carry, y = step(carry, x)` for each x along the first axis of xs.

    It returns the last carry and the stacked ys. `length` counts the steps where xs has no arrays.
    With `reverse` the steps run from the last x to the first, and each y still lies beside its x.
    In a graph the step is traced once.
    """
    with blame("scan"):
        if not callable(step):
            raise DTypeError(f"the step must be a function, not a {type(step).__name__}")
        start, scanned = FlatTree(carry), FlatTree(xs)
        scanned.leaves = list(map(asarray, scanned.leaves))
        length = _scan_length(scanned.leaves, length)
    if reverse:
        scanned.leaves = [x[::-1] for x in scanned.leaves]
    results = None
    if type(length) is int and length and find_traced([*start.leaves, *scanned.leaves]) is None:
        results = _scan_eagerly(step, start, scanned, length)
    carry, ys = results or _scan_in_graph(step, start, scanned, length)
    return carry, ys.rebuilt([y[::-1] for y in ys.leaves] if reverse else ys.leaves)


def _scan_length(xs: Sequence[Tensor], length: int | None) -> int:
    if not all(x.ndim for x in xs):
        raise ShapeError("each array in xs needs a first axis to scan along, but one is a scalar")
    lengths = [x.shape[0] for x in xs]
    if length is not None:
        lengths += shapes.as_shape((length,))
    if not lengths:
        raise ArgumentError("xs holds no array, so give the number of steps as length=")
    if any(each != lengths[0] for each in lengths):
        given = sorted(distinct(lengths))
        raise ShapeError(f"xs and length must agree on the steps, but give {given}")
    return lengths[0]


def _step_results(
    result: object, start: FlatTree, first_y: FlatTree | None
) -> tuple[FlatTree, FlatTree]:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ArgumentError("scan: the step must return a pair, (carry, y); y may be None")
    return FlatTree(result[0], start, "scan: the carry"), FlatTree(result[1], first_y, "scan: y")


def _scan_eagerly(
    step: Callable[..., tuple[State, object]], start: FlatTree, xs: FlatTree, length: int
) -> tuple[State, FlatTree] | None:
    """None if the step turns out to read a graph's values through its closure."""
    carry = start
    ys: list[FlatTree] = []
    for t in range(length):
        result = step(start.rebuilt(carry.leaves), xs.rebuilt([x[t] for x in xs.leaves]))
        before, (carry, y) = carry, _step_results(result, start, ys[0] if ys else None)
        if not t and find_traced([*carry.leaves, *y.leaves]) is not None:
            return None
        if before.types != carry.types:
            _adapt_carry(before.types, carry)
        # The step may go on to change its y in place, as it does if that is also its carry.
        y.leaves = [
            x if isinstance(x, Symbolic | complex | float | int) else copy(x) for x in y.leaves
        ]
        ys.append(y)
    with blame("scan"):
        ys[0].leaves = [_stacked(column) for column in zip(*(y.leaves for y in ys), strict=True)]
    return start.rebuilt(carry.leaves), ys[0]


def _adapt_carry(before: Sequence[LeafType], carry: FlatTree) -> None:
    """As in a graph, a Python number takes the type of the array in its place."""
    old = [each.spec for each in map(LeafType.adapted_to, before, carry.types)]
    carry.types = list(map(LeafType.adapted_to, carry.types, before))
    with blame("scan"):
        control.require_same(old, [each.spec for each in carry.types], control.CARRY_CHANGED)
    pairs = zip(carry.leaves, carry.types, strict=True)
    carry.leaves = [x if each.is_weak else cast(x, each.spec.dtype) for x, each in pairs]


def _stacked(column: Sequence[ArrayLike]) -> Tensor:
    dtype = functools.reduce(LeafType.joined, map(LeafType.of, column)).spec.dtype
    return stack([cast(y, dtype) if LeafType.of(y).is_weak else y for y in column])


def _scan_in_graph(
    step: Callable[..., tuple[State, object]], start: FlatTree, xs: FlatTree, length: int
) -> tuple[State, FlatTree]:
    step = without_outer_writes(step, "scan")
    count, ys = len(start.leaves), FlatTree(None)
    slices = [LeafType(Spec(x.shape[1:], x.dtype)) for x in xs.leaves]

    def flat_step(*inputs: Tensor) -> list[ArrayLike]:
        nonlocal ys
        result = step(start.rebuilt(inputs[:count]), xs.rebuilt(inputs[count:]))
        carry, ys = _step_results(result, start, None)
        return [*carry.leaves, *ys.leaves]

    body, types = _settled(lambda types: Subgraph(flat_step, [*types, *slices]), start.types)
    captured, (function,) = with_all_captures([body.giving([*types, *body.types[count:]])])
    inputs = [*_converted(start, types), *xs.leaves, *captured]
    results = emit_scan(inputs, Scan(function, length, count, len(slices)))
    ys.leaves = results[count:]
    return start.rebuilt(results[:count], types), ys


def _run_compiled(op: str, inputs: Sequence[Array], attributes: Attributes) -> tuple[Array, ...]:
    """What stands in for a NumPy reference: the one node, as a program."""
    values, builder = [Value(Spec(x.shape, x.dtype)) for x in inputs], Builder()
    results = builder.add_all(op, values, attributes)
    function = Function(values, builder.nodes, results)
    return compiler.CompiledFunction(function, CPU, optimize=True, tune=False).run(inputs)


def _cond_gradient(
    f: Operators,
    dy: Tensor,
    dys: Sequence[Tensor],
    xs: Sequence[Tensor],
    wanted: Sequence[bool],
    used: Sequence[bool],
    branches: Cond,
) -> Gradients:
    """Another conditional, whose branches run forward again and then backward."""
    test, *operands = xs
    incoming = [dy if is_used else None for dy, is_used in zip(dys, used, strict=True)]
    places = [n for n, is_wanted in enumerate(wanted[1:]) if is_wanted]

    def backward(branch: Function) -> tuple[Tensor, ...]:
        def forward(*chosen: Tensor) -> list[Tensor]:
            given = dict(enumerate(operands)) | dict(zip(places, chosen, strict=True))
            return replay(branch, list(given.values()))

        return tuple(vjp(forward, *(operands[n] for n in places))[1](incoming))

    gradients = cond(test, *(functools.partial(backward, branch) for branch in branches))
    found = dict(zip(places, gradients, strict=True))
    return (None, *map(found.get, range(len(operands))))


_COND_DERIVATIVE = Derivative("dys xs wanted used attributes", _cond_gradient, of=ALL_INPUTS)

# fmt: off
registry.add(ops.Operator("cond", "One of two subgraphs", control.infer_cond,
                          functools.partial(_run_compiled, "cond"),
                          [_COND_DERIVATIVE], record=Cond))
registry.add(ops.Operator("while_loop", "A subgraph, for as long as another holds",
                          control.infer_while, functools.partial(_run_compiled, "while_loop"),
                          record=While))
registry.add(ops.Operator("scan", "A subgraph for each slice, in order", control.infer_scan,
                          functools.partial(_run_compiled, "scan"),
                          [SCAN_DERIVATIVE], record=Scan))
# fmt: on
