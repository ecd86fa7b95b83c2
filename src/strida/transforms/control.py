"""Branches and loops that depend on traced values."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from strida import ops
from strida.array.creation import asarray
from strida.array.dispatch import emit
from strida.array.symbolic import BRANCH, Symbolic
from strida.array.tensor import Tensor, as_tensor, wrap
from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.errors import DTypeError, ShapeError, blame
from strida.core.spec import Spec
from strida.graph.ir import Function, Value
from strida.ops import registry
from strida.ops.definition import numbered
from strida.ops.registry import Emit
from strida.transforms import trees
from strida.transforms.gradients import vjp
from strida.transforms.recorder import Recorder, Traced, tracing

__all__ = ["cond", "while_loop"]


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    """`if_true(*operands)` or `if_false(*operands)`. Only the chosen one runs.

    In a graph both are traced, and must give results of the same structure, shapes and types.
    """
    with blame("cond"):
        test = _checked_predicate(predicate)
    if not isinstance(test, Symbolic):
        return (if_true if test else if_false)(*operands)
    first = _Subgraph(lambda: if_true(*operands), [])
    second = _Subgraph(lambda: if_false(*operands), [], first.structure, "if_false's result")
    captured, branches = _with_all_captures([first, second])
    return trees.unflatten(first.structure, _emit_all("cond", [test, *captured], branches))


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    """`while condition(state): state = body(state)`, and then the state.

    In a graph the body is traced once, and must keep the state's structure, shapes and types.
    """
    while not any(isinstance(leaf, Traced) for leaf in trees.flatten(state)[0]):
        test = condition(state)
        if isinstance(test, Symbolic):
            break
        if not test:
            return state
        state = body(state)
    leaves, structure = trees.flatten(state)
    carried = [as_tensor(leaf) for leaf in leaves]
    specs = [Spec(x.shape, x.dtype) for x in carried]

    def test_of(*values: Tensor) -> Tensor:
        result = condition(trees.unflatten(structure, values))
        with blame("while_loop"):
            return _checked_predicate(result)

    step = _Subgraph(
        lambda *xs: body(trees.unflatten(structure, xs)), specs, structure, "the state"
    )
    captured, functions = _with_all_captures([_Subgraph(test_of, specs), step])
    return trees.unflatten(structure, _emit_all("while_loop", [*carried, *captured], functions))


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


_ANY = object()


class _Subgraph:
    def __init__(
        self, f: Callable[..., Any], specs: Sequence[Spec], like: Any = _ANY, role: str = ""
    ) -> None:
        self.recorder = Recorder(is_nested=True)
        token = BRANCH.set(self.recorder)
        try:
            with tracing(self.recorder):
                result = f(*map(self.recorder.input, specs))
                leaves, self.structure = trees.flatten(result)
                leaves = leaves if like is _ANY else trees.leaves_like(like, result, role)
                self.function = self.recorder.function(leaves)
        finally:
            BRANCH.reset(token)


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


def _infer_cond(inputs: Sequence[Spec], branches: tuple[Function, Function]) -> tuple[Spec, ...]:
    _require_predicate(inputs[0])
    first, second = (_results_of(branch, inputs[1:]) for branch in branches)
    _require_same(first, second, "the branches must agree, but give {} and {}")
    if not first:
        raise ShapeError("the branches must return at least one array")
    return first


def _infer_loop(inputs: Sequence[Spec], functions: tuple[Function, Function]) -> tuple[Spec, ...]:
    (test,), state = (_results_of(function, inputs) for function in functions)
    _require_predicate(test)
    _require_same(inputs[: len(state)], state, "the body must keep the state, but turns {} into {}")
    if not state:
        raise ShapeError("the state must hold at least one array")
    return state


# A program hands the references its subgraphs already compiled.


def _run_cond(inputs: Sequence[Array], branches: Any) -> tuple[Array, ...]:
    return tuple(branches[0 if branches[0].is_true(inputs[0]) else 1].run(inputs[1:]))


def _run_loop(inputs: Sequence[Array], functions: Any) -> tuple[Array, ...]:
    (test, body), values = functions, list(inputs)
    count = len(body.function.outputs)
    while test.is_true(test.run(values)[0]):
        values[:count] = body.run(values)
    return tuple(values[:count])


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
# fmt: on
