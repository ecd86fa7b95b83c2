"""Traces Python functions into subgraphs, and applies subgraphs to tensors again."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from strida.compiler.control import Scan, scan_results
from strida.compiler.ir import Builder, Function, Value
from strida.core import dtypes
from strida.core.dims import is_surely_same
from strida.core.errors import ArgumentError, blame
from strida.core.spec import Spec
from strida.functions.creation import empty
from strida.ops.attributes import Attributes
from strida.tensor.dispatch import emit
from strida.tensor.symbolic import Symbolic, innermost_nested_trace, tracing
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor, wrap
from strida.transforms import trees
from strida.transforms.recorder import Recorder, Traced, as_number
from strida.transforms.tape import Tracked


class LeafType(NamedTuple):
    """The shape and type of an array or a Python number that enters or leaves a subgraph."""

    spec: Spec
    is_weak: bool = False  # Whether it stands for a Python number.

    @classmethod
    def of(cls, leaf: ArrayLike) -> "LeafType":
        x = as_tensor(leaf)
        is_weak = type(leaf) in (int, float, complex) or (isinstance(x, Symbolic) and x.is_weak)
        return cls(Spec(x.shape, x.dtype), is_weak)

    def joined(self, other: "LeafType") -> "LeafType":
        """What can stand for both. Two arrays that differ are left for the shape rule to refuse."""
        if not (self.is_weak or other.is_weak):
            return self
        dtype = dtypes.promoted(self._sample, other._sample)
        return LeafType(Spec(self.spec.shape, dtype), self.is_weak and other.is_weak)

    def adapted_to(self, other: "LeafType") -> "LeafType":
        """A number takes the type of what stands in its place, and an array keeps its own."""
        return self.joined(other) if self.is_weak else self

    @property
    def _sample(self) -> object:
        return self.spec.dtype.type().item() if self.is_weak else self.spec.dtype


class FlatTree:
    """Nested arrays and numbers as a list of leaves. A None among them stays None."""

    def __init__(self, tree: object, like: "FlatTree | None" = None, role: str = "") -> None:
        """`role` names the tree in the error if its structure is not that of `like`."""
        every, self.structure = trees.flatten(tree)
        every = every if like is None else trees.leaves_like(like.structure, tree, role)
        self.are_none: list[bool] = [leaf is None for leaf in every]
        if like is not None and like.are_none != self.are_none:
            raise ArgumentError(f"{role} must have None in the same places")
        self.leaves = [leaf for leaf in every if leaf is not None]
        self.types = list(map(LeafType.of, self.leaves))

    def rebuilt(self, values: Sequence[Tensor], types: Sequence[LeafType] | None = None) -> Any:
        if types is not None:
            values = [as_number(x) if t.is_weak else x for x, t in zip(values, types, strict=True)]
        rest = iter(values)
        return trees.unflatten(self.structure, (None if n else next(rest) for n in self.are_none))


class Subgraph(FlatTree):
    """A traced function, whose results are the tree."""

    def __init__(
        self,
        f: Callable[..., object],
        inputs: Sequence[LeafType],
        like: FlatTree | None = None,
        role: str = "",
    ) -> None:
        self.recorder = Recorder(is_nested=True)
        with tracing(self.recorder):
            super().__init__(f(*(self.recorder.input(*each) for each in inputs)), like, role)
            self.function = self.recorder.function(self.leaves)

    def giving(self, types: Sequence[LeafType]) -> "Subgraph":
        """With each number among its results converted, where that drops no fraction."""
        builder, outputs = Builder(), []
        for value, own, wanted in zip(self.function.outputs, self.types, types, strict=True):
            dtype = wanted.spec.dtype
            fits = dtypes.kind_rank(value.dtype) <= dtypes.kind_rank(dtype)
            outputs.append(builder.cast(value, dtype) if own.is_weak and fits else value)
        self.function = Function(
            self.function.inputs, [*self.function.nodes, *builder.nodes], outputs
        )
        return self


def with_all_captures(graphs: Sequence[Subgraph]) -> tuple[list[Symbolic], tuple[Function, ...]]:
    """The outer values that any of them reads, and each as a function that takes all of those."""
    outer = {key: x for graph in graphs for key, (x, _) in graph.recorder.captured.items()}
    functions = []
    for graph in graphs:
        own, function = graph.recorder.captured, graph.function
        more = [own[key][1] if key in own else Value(x._spec) for key, x in outer.items()]
        functions.append(Function([*function.inputs, *more], function.nodes, function.outputs))
    return list(outer.values()), tuple(functions)


def find_traced(leaves: Iterable[object]) -> Traced | None:
    """The first that is a value of a graph, perhaps beneath a gradient's tape."""
    for x in leaves:
        while isinstance(x, Tracked):
            x = x._primal
        if isinstance(x, Traced):
            return x
    return None


def emit_all(op: str, inputs: Sequence[Tensor], attributes: Attributes) -> tuple[Tensor, ...]:
    results = emit(op, inputs, attributes)
    return results if isinstance(results, tuple) else (results,)


def replay(function: Function, inputs: Sequence[Tensor]) -> list[Tensor]:
    """Apply each node of a function again, and give its results."""
    tensors = replayed_values(function, inputs)
    return [tensors[value] for value in function.outputs]


def replayed_values(function: Function, inputs: Sequence[Tensor]) -> dict[Value, Tensor]:
    """In a graph, even the nodes that read only constants are recorded, with no copy of those."""
    traced = find_traced(inputs)
    recorder = innermost_nested_trace() or (None if traced is None else traced._trace)
    read = [*function.outputs, *(value for node in function.nodes for value in node.inputs)]
    tensors: dict[Value, Tensor] = {v: wrap(v.data) for v in read if v.data is not None}
    if isinstance(recorder, Recorder):
        tensors = {value: Traced(recorder, value) for value in tensors}
        inputs = [
            x if isinstance(x, Symbolic) else Traced(recorder, recorder.value_of(x)) for x in inputs
        ]
    tensors.update(zip(function.inputs, inputs, strict=True))
    for node in function.nodes:
        results = emit_all(node.op, [tensors[value] for value in node.inputs], node.attributes)
        tensors.update(zip(node.outputs, results, strict=True))
    return tensors


def emit_scan(inputs: Sequence[Tensor], scan: Scan) -> list[Tensor]:
    """The results of a scan. Those that need no loop are left out of its node."""
    body, length, carried, scanned = scan
    with blame("scan"):
        specs = scan_results([Spec(x.shape, x.dtype) for x in inputs], scan)
    xs, captures = inputs[carried : carried + scanned], inputs[carried + scanned :]
    # A symbolic length needs no guard, since the loop is right for 0 and 1 too.
    if is_surely_same(length, 0):
        device = inputs[0]._peer_device if inputs else None
        stacks = [empty(y.shape, dtype=y.dtype, device=device) for y in specs[carried:]]
        return [*inputs[:carried], *stacks]
    if is_surely_same(length, 1):
        results = replay(body, [*inputs[:carried], *(x[0] for x in xs), *captures])
        return [*results[:carried], *(y[None] for y in results[carried:])]

    # A carried value that never changes becomes a capture, which a gradient need not stack.
    known = {n: inputs[n] for n in range(carried) if body.outputs[n] is body.inputs[n]}
    order = sorted(range(len(inputs)), key=lambda n: n in known)
    changing = carried - len(known)
    whole = dict(zip(body.inputs[carried:], xs, strict=False))
    known |= {n: whole[y] for n, y in enumerate(body.outputs) if n >= carried and y in whole}
    if computed := [n for n in range(len(specs)) if n not in known]:
        body = Function(
            [body.inputs[n] for n in order], body.nodes, [body.outputs[n] for n in computed]
        )
        made = emit_all("scan", [inputs[n] for n in order], Scan(body, length, changing, scanned))
        known.update(zip(computed, made, strict=True))
    return [known[n] for n in range(len(specs))]
