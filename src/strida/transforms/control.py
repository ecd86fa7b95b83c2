"""Branches and loops that depend on traced values."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from strida import ops
from strida.compiler.control import Cond, Scan, While
from strida.compiler.ir import Builder, Function, Value
from strida.core import dtypes, limits, shapes
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, DTypeError, ShapeError, blame
from strida.core.spec import Spec
from strida.functions.arranging import stack
from strida.functions.creation import asarray, empty
from strida.functions.types import cast
from strida.ops import registry
from strida.ops.definition import numbered
from strida.ops.registry import Emit
from strida.tensor.dispatch import emit
from strida.tensor.symbolic import Symbolic, tracing
from strida.tensor.tensor import Tensor, as_tensor, wrap
from strida.transforms import trees
from strida.transforms.gradients import vjp
from strida.transforms.recorder import Recorder, Traced, as_number
from strida.transforms.tape import Tracked

__all__ = ["cond", "scan", "while_loop"]


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`. Only the chosen one runs.

    In a graph both are traced, and must give results of the same structure, shapes and types.
    """
    with blame("cond"):
        test = _checked_predicate(predicate)
        if not (callable(if_true) and callable(if_false)):
            raise DTypeError("the branches must be functions; to choose between arrays, use where")
    if not isinstance(test, Symbolic):
        return (if_true if test else if_false)(*operands)
    leaves, structure = trees.flatten(operands)
    # Each branch gets lists and dicts of its own, which it may change.
    first = _Subgraph(lambda: if_true(*trees.unflatten(structure, leaves)), [])
    second = _Subgraph(
        lambda: if_false(*trees.unflatten(structure, leaves)), [], first, "cond: if_false's result"
    )
    kinds = list(map(_Kind.joined, first.kinds, second.kinds))
    captured, branches = _with_all_captures([first.giving(kinds), second.giving(kinds)])
    return first.rebuilt(_emit_all("cond", [test, *captured], Cond(*branches)), kinds)


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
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
    start = _Result(state)
    kinds = start.kinds
    # A Python number in the state takes the type that the body gives it, so this may take turns.
    while True:
        step = _Subgraph(lambda *xs: body(start.rebuilt(xs)), kinds, start, "while_loop: the state")
        pairs = zip(kinds, step.kinds, strict=True)
        kinds, before = [old.joined(new) if old.is_weak else old for old, new in pairs], kinds
        if kinds == before:
            break
    check = _Subgraph(lambda *xs: _loop_test(condition, start.rebuilt(xs)), kinds)
    captured, functions = _with_all_captures([check, step.giving(kinds)])
    carried = [cast(x, kind.spec.dtype) for x, kind in zip(start.leaves, kinds, strict=True)]
    return start.rebuilt(_emit_all("while_loop", [*carried, *captured], While(*functions)), kinds)


def scan(
    step: Callable[[Any, Any], Any],
    carry: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """`carry, y = step(carry, x)` for each x along the first axis of xs.

    It returns the last carry and the stacked ys. `length` counts the steps where xs has no arrays.
    With `reverse` the steps run from the last x to the first, and each y still lies beside its x.
    In a graph the step is traced once.
    """
    with blame("scan"):
        if not callable(step):
            raise DTypeError(f"the step must be a function, not a {type(step).__name__}")
        start, scanned = _Result(carry), _Result(xs)
        scanned.leaves = list(map(asarray, scanned.leaves))
        length = _scan_length(scanned.leaves, length)
    if reverse:
        scanned.leaves = [x[::-1] for x in scanned.leaves]
    results = None
    if length and not _any_traced([*start.leaves, *scanned.leaves]):
        results = _scan_eagerly(step, start, scanned, length)
    carry, ys = results or _scan_in_graph(step, start, scanned, length)
    return carry, ys.rebuilt([y[::-1] for y in ys.leaves] if reverse else ys.leaves)


def _scan_length(xs: Sequence[Tensor], length: int | None) -> int:
    if not all(x.ndim for x in xs):
        raise ShapeError("each array in xs needs a first axis to scan along, but one is a scalar")
    lengths = {len(x) for x in xs}
    if length is not None:
        lengths.add(shapes.as_shape((length,))[0])
    if not lengths:
        raise ArgumentError("xs holds no array, so give the number of steps as length=")
    if len(lengths) > 1:
        raise ShapeError(f"xs and length must agree on the steps, but give {sorted(lengths)}")
    return lengths.pop()


def _any_traced(leaves: Sequence[Any]) -> bool:
    """Whether a graph is being built from one of them, perhaps beneath a gradient's tape."""
    return any(
        _any_traced([x._primal]) if isinstance(x, Tracked) else isinstance(x, Traced)
        for x in leaves
    )


def _step_results(result: Any, start: "_Result", first_y: "_Result | None") -> "list[_Result]":
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ArgumentError("scan: the step must return a pair, (carry, y); y may be None")
    return [_Result(result[0], start, "scan: the carry"), _Result(result[1], first_y, "scan: y")]


def _scan_eagerly(
    step: Callable[[Any, Any], Any], start: "_Result", xs: "_Result", length: int
) -> "tuple[Any, _Result] | None":
    """None if the step turns out to read a graph's values through its closure."""
    carry = start
    ys: list[_Result] = []
    for t in range(length):
        result = step(start.rebuilt(carry.leaves), xs.rebuilt([x[t] for x in xs.leaves]))
        before, (carry, y) = carry, _step_results(result, start, ys[0] if ys else None)
        if not t and _any_traced([*carry.leaves, *y.leaves]):
            return None
        if before.kinds != carry.kinds:
            _require_kept(before.kinds, carry.kinds)
        ys.append(y)
    with blame("scan"):
        ys[0].leaves = [_stacked(column) for column in zip(*(y.leaves for y in ys), strict=True)]
    return start.rebuilt(carry.leaves), ys[0]


def _require_kept(before: "Sequence[_Kind]", after: "Sequence[_Kind]") -> None:
    """As a graph would, where a Python number takes the type of the array in its place."""
    pairs = list(zip(before, after, strict=True))
    old = [(a.joined(b) if a.is_weak else a).spec for a, b in pairs]
    new = [(b.joined(a) if b.is_weak else b).spec for a, b in pairs]
    with blame("scan"):
        _require_same(old, new, "the step must keep the carry, but turns {} into {}")


def _stacked(column: Sequence[Any]) -> Tensor:
    dtype = functools.reduce(_Kind.joined, map(_Kind.of, column)).spec.dtype
    return stack([cast(y, dtype) for y in column])


def _scan_in_graph(
    step: Callable[[Any, Any], Any], start: "_Result", xs: "_Result", length: int
) -> "tuple[Any, _Result]":
    count, kinds = len(start.leaves), start.kinds
    slices = [_Kind(Spec(x.shape[1:], x.dtype), False) for x in xs.leaves]
    ys: list[_Result] = []

    def flat_step(*inputs: Tensor) -> list[Any]:
        result = step(start.rebuilt(inputs[:count]), xs.rebuilt(inputs[count:]))
        carry, y = _step_results(result, start, None)
        ys.append(y)
        return [*carry.leaves, *y.leaves]

    # A Python number in the carry takes the type that the step gives it, so this may repeat.
    while True:
        body = _Subgraph(flat_step, [*kinds, *slices])
        pairs = zip(kinds, body.kinds[:count], strict=True)
        kinds, before = [old.joined(new) if old.is_weak else old for old, new in pairs], kinds
        if kinds == before:
            break
    captured, (function,) = _with_all_captures([body.giving([*kinds, *body.kinds[count:]])])
    carried = [cast(x, kind.spec.dtype) for x, kind in zip(start.leaves, kinds, strict=True)]
    inputs, attributes = (
        [*carried, *xs.leaves, *captured],
        Scan(function, length, count, len(slices)),
    )
    if length and function.outputs:
        results = list(_emit_all("scan", inputs, attributes))
    else:
        with blame("scan"):
            specs = _scan_results([Spec(x.shape, x.dtype) for x in inputs], attributes)
        device = inputs[0]._peer_device if inputs else None
        results = carried + [empty(y.shape, dtype=y.dtype, device=device) for y in specs[count:]]
    ys[-1].leaves = results[count:]
    return start.rebuilt(results[:count], kinds), ys[-1]


def _loop_test(condition: Callable[[Any], Any], state: Any) -> Tensor:
    result = condition(state)
    with blame("while_loop"):
        return _checked_predicate(result)


def _checked_predicate(predicate: Any) -> Tensor:
    test = asarray(predicate)
    _require_predicate(Spec(test.shape, test.dtype))
    return test


def _require_predicate(spec: Spec) -> None:
    if spec.size != 1:
        raise ShapeError(f"the condition must be a single bool, but has shape {spec.shape}")
    if spec.dtype != dtypes.BOOL:
        raise DTypeError(f"the condition must be a bool, not {spec.dtype}; compare it with 0")


def _emit_all(op: str, inputs: Sequence[Any], attributes: Any) -> tuple[Tensor, ...]:
    results = emit(op, inputs, attributes)
    return results if isinstance(results, tuple) else (results,)


class _Kind(NamedTuple):
    spec: Spec
    is_weak: bool  # Whether it stands for a Python number.

    @classmethod
    def of(cls, leaf: Any) -> "_Kind":
        x = as_tensor(leaf)
        is_weak = type(leaf) in (int, float, complex) or (isinstance(x, Symbolic) and x.is_weak)
        return cls(Spec(x.shape, x.dtype), is_weak)

    def joined(self, other: "_Kind") -> "_Kind":
        """What can stand for both. Two arrays that differ are left for the shape rule to refuse."""
        if not (self.is_weak or other.is_weak):
            return self
        dtype = dtypes.promoted(self._sample, other._sample)
        return _Kind(Spec(self.spec.shape, dtype), self.is_weak and other.is_weak)

    @property
    def _sample(self) -> Any:
        return self.spec.dtype.type().item() if self.is_weak else self.spec.dtype


class _Result:
    """Nested arrays and numbers. A None among them stays None."""

    def __init__(self, tree: Any, like: "_Result | None" = None, role: str = "") -> None:
        every, self.structure = trees.flatten(tree)
        every = every if like is None else trees.leaves_like(like.structure, tree, role)
        self.are_none: list[bool] = [leaf is None for leaf in every]
        if like is not None and like.are_none != self.are_none:
            raise ArgumentError(f"{role} must have None in the same places")
        self.leaves = [leaf for leaf in every if leaf is not None]
        self.kinds = list(map(_Kind.of, self.leaves))

    def rebuilt(self, values: Sequence[Tensor], kinds: Sequence[_Kind] | None = None) -> Any:
        if kinds is not None:
            values = [as_number(x) if k.is_weak else x for x, k in zip(values, kinds, strict=True)]
        rest = iter(values)
        return trees.unflatten(self.structure, (None if n else next(rest) for n in self.are_none))


class _Subgraph(_Result):
    def __init__(
        self,
        f: Callable[..., Any],
        inputs: Sequence[_Kind],
        like: _Result | None = None,
        role: str = "",
    ) -> None:
        self.recorder = Recorder(is_nested=True)
        with tracing(self.recorder):
            super().__init__(f(*(self.recorder.input(*kind) for kind in inputs)), like, role)
            self.function = self.recorder.function(self.leaves)

    def giving(self, kinds: Sequence[_Kind]) -> "_Subgraph":
        """With each number among its results converted, where that drops no fraction."""
        builder, outputs = Builder(), []
        for value, own, kind in zip(self.function.outputs, self.kinds, kinds, strict=True):
            fits = dtypes.kind_rank(value.dtype) <= dtypes.kind_rank(kind.spec.dtype)
            outputs.append(builder.cast(value, kind.spec.dtype) if own.is_weak and fits else value)
        self.function = Function(
            self.function.inputs, [*self.function.nodes, *builder.nodes], outputs
        )
        return self


def _with_all_captures(graphs: Sequence[_Subgraph]) -> tuple[list[Symbolic], tuple[Function, ...]]:
    """The outer values that any of them reads, and each as a function that takes all of those."""
    outer = {key: x for graph in graphs for key, (x, _) in graph.recorder.captured.items()}
    functions = []
    for graph in graphs:
        own, function = graph.recorder.captured, graph.function
        more = [own[key][1] if key in own else Value(x._spec) for key, x in outer.items()]
        functions.append(Function([*function.inputs, *more], function.nodes, function.outputs))
    return list(outer.values()), tuple(functions)


def _results_of(function: Function, inputs: Sequence[Spec]) -> tuple[Spec, ...]:
    if [value.spec for value in function.inputs] != list(inputs):
        raise ShapeError(f"a subgraph takes {function.inputs}, not {inputs}")
    return tuple(value.spec for value in function.outputs)


def _require_same(first: Sequence[Spec], second: Sequence[Spec], problem: str) -> None:
    if tuple(first) != tuple(second):
        same_shapes = [spec.shape for spec in first] == [spec.shape for spec in second]
        listed = (", ".join(map(str, specs)) for specs in (first, second))
        raise (DTypeError if same_shapes else ShapeError)(problem.format(*listed))


def _infer_cond(inputs: Sequence[Spec], branches: Cond) -> tuple[Spec, ...]:
    _require_predicate(inputs[0])
    first, second = (_results_of(branch, inputs[1:]) for branch in branches)
    _require_same(first, second, "the branches must agree, but give {} and {}")
    if not first:
        raise ShapeError("the branches must return at least one array")
    return first


def _infer_loop(inputs: Sequence[Spec], functions: While) -> tuple[Spec, ...]:
    (test,), state = (_results_of(function, inputs) for function in functions)
    _require_predicate(test)
    _require_same(inputs[: len(state)], state, "the body must keep the state, but turns {} into {}")
    if not state:
        raise ShapeError("the state must hold at least one array")
    return state


def _scan_results(inputs: Sequence[Spec], attributes: Scan) -> tuple[Spec, ...]:
    body, length, carried, scanned = attributes
    counts = (length, carried, scanned)
    if any(type(n) is not int or n < 0 for n in counts) or carried + scanned > len(inputs):
        raise ArgumentError(f"the counts {counts} do not fit its {len(inputs)} inputs")
    xs = inputs[carried : carried + scanned]
    if any(x.shape[:1] != (length,) for x in xs):
        raise ShapeError(f"it has {length} steps, but scans {', '.join(map(str, xs))}")
    slices = [Spec(x.shape[1:], x.dtype) for x in xs]
    results = _results_of(body, [*inputs[:carried], *slices, *inputs[carried + scanned :]])
    problem = "the step must keep the carry, but turns {} into {}"
    _require_same(inputs[:carried], results[:carried], problem)
    return *results[:carried], *(Spec((length, *y.shape), y.dtype) for y in results[carried:])


def _infer_scan(inputs: Sequence[Spec], attributes: Scan) -> tuple[Spec, ...]:
    if not (results := _scan_results(inputs, attributes)):
        raise ShapeError("the step must return at least one array")
    return results


# A program hands the references its subgraphs already compiled.


def _run_cond(inputs: Sequence[Array], branches: Any) -> tuple[Array, ...]:
    return tuple(branches[0 if branches[0].is_true(inputs[0]) else 1].run(inputs[1:]))


def _run_loop(inputs: Sequence[Array], functions: Any) -> tuple[Array, ...]:
    (test, body), values = functions, list(inputs)
    count, turns = len(body.function.outputs), iter(range(limits.most_iterations()))
    while test.is_true(test.run(values)[0]):
        if next(turns, None) is None:
            raise limits.too_many_iterations()
        values[:count] = body.run(values)
    return tuple(values[:count])


def _run_scan(inputs: Sequence[Array], attributes: Any) -> tuple[Array, ...]:
    body, length, carried, scanned = attributes
    device, carry, captured = body.device, inputs[:carried], inputs[carried + scanned :]
    xs = [device.to_host(x) for x in inputs[carried : carried + scanned]]
    ys = [np.empty((length, *y.shape), y.dtype) for y in body.function.outputs[carried:]]
    for t in range(length):
        results = body.run([*carry, *(device.from_host(x[t, ...]) for x in xs), *captured])
        carry = results[:carried]
        for stacked, y in zip(ys, results[carried:], strict=True):
            stacked[t] = device.to_host(y)
    return *carry, *map(device.from_host, ys)


def _replay(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    known = dict(zip(function.inputs, inputs, strict=True))

    def found(values: Sequence[Value]) -> list[Tensor]:
        return [known[value] if value.data is None else wrap(value.data) for value in values]

    for node in function.nodes:
        results = _emit_all(node.op, found(node.inputs), node.attributes)
        known.update(zip(node.outputs, results, strict=True))
    return found(function.outputs)


def _cond_gradient(
    emit: Emit, saved: Mapping[str, Any], specs: Sequence[Spec], branches: tuple[Function, Function]
) -> tuple[Any, ...]:
    """Another conditional, whose branches run forward again and then backward."""
    test, *operands = (saved[key] for key in numbered("x", specs))
    incoming = [saved[key] for key in numbered("dy", branches[0].outputs)]
    wanted = [n for n, is_wanted in enumerate(saved["wanted"][1:]) if is_wanted]

    def backward(branch: Function) -> Any:
        def forward(*chosen: Tensor) -> list[Tensor]:
            given = dict(enumerate(operands)) | dict(zip(wanted, chosen, strict=True))
            return _replay(branch, list(given.values()))

        return vjp(forward, *(operands[n] for n in wanted))[1](incoming)

    gradients = cond(test, *(functools.partial(backward, branch) for branch in branches))
    found = dict(zip(wanted, gradients, strict=True))
    return (None, *map(found.get, range(len(operands))))


# fmt: off
registry.add(ops.Operator("cond", "One of two subgraphs", _infer_cond, _run_cond,
                          _cond_gradient, frozenset({"dy", "x"})))
registry.add(ops.Operator("while_loop", "A subgraph, for as long as another holds",
                          _infer_loop, _run_loop))
registry.add(ops.Operator("scan", "A subgraph for each slice, in order", _infer_scan, _run_scan))
# fmt: on
