"""Values, nodes and functions. A node is never changed, so functions can share them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strida import ops
from strida.compiler.recipes import Folded, Packed, Source
from strida.core.dims import Expression, agree
from strida.core.dtypes import FLOAT64, Array, DType, is_float
from strida.core.errors import ModelError
from strida.core.spec import Shape, Spec
from strida.ops.attributes import NO_ATTRIBUTES, A, Attributes, ExtentValue, ToShape, ToType, expect

_NOTHING: dict[Any, Any] = {}


class Value:
    """An input, a node's result, or with `data` a constant, which any function may use."""

    __slots__ = ("__weakref__", "data", "derived", "dtype", "recipe", "shape", "spec")

    def __init__(self, spec: Spec, data: Array | None = None) -> None:
        self.spec, self.data = spec, data
        self.shape: Shape = spec.shape
        self.dtype: DType = spec.dtype
        # What has been worked out from a constant, for the programs of other shapes to share.
        self.derived: dict[Any, Any] = {} if data is not None else _NOTHING
        self.recipe: Folded | Packed | None = None  # Of a constant that comes from a large one.

    @property
    def source(self) -> Source:
        assert self.data is not None
        return Source(self.data, self.recipe)

    def __repr__(self) -> str:
        return f"<{self.spec}>"


def constant(data: Array) -> Value:
    """The array must be nobody else's."""
    data.flags.writeable = False
    return Value(Spec(data.shape, data.dtype), data)


class Node(NamedTuple):
    op: str
    inputs: tuple[Value, ...]
    attributes: Attributes
    outputs: tuple[Value, ...]
    parts: tuple["Node", ...] = ()  # Of a fused node: what to run if a device cannot fuse it.

    def attributes_as(self, record: type[A]) -> A:
        """The attributes, typed as the record that the node's operator has."""
        return expect(self.attributes, record)


class Function:
    """Nodes come after those whose results they read."""

    __slots__ = ("inputs", "nodes", "outputs")

    def __init__(
        self, inputs: Sequence[Value], nodes: Sequence[Node], outputs: Sequence[Value]
    ) -> None:
        self.inputs, self.nodes, self.outputs = tuple(inputs), tuple(nodes), tuple(outputs)


class Builder:
    """Collects nodes, and infers their results."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.producers: dict[Value, Node] = {}

    def keep(self, node: Node) -> None:
        self.nodes.append(node)
        for output in node.outputs:
            self.producers[output] = node

    def add_all(
        self, op: str, inputs: Sequence[Value], attributes: Attributes
    ) -> tuple[Value, ...]:
        specs = ops.get(op).infer([value.spec for value in inputs], attributes)
        node = Node(op, tuple(inputs), attributes, tuple(map(Value, specs)))
        self.keep(node)
        return node.outputs

    def add(self, op: str, *inputs: Value, attributes: Attributes = NO_ATTRIBUTES) -> Value:
        return self.add_all(op, inputs, attributes)[0]

    def number(self, value: float, dtype: DType) -> Value:
        """A constant, or for an expression over symbolic extents the node that computes it."""
        if isinstance(value, Expression):
            return self.add("extent", attributes=ExtentValue(value, dtype))
        return number(value, dtype)

    def cast(self, value: Value, dtype: DType) -> Value:
        """A real extent is made in the narrower type at once, since a GPU may lack float64."""
        if value.dtype == dtype:
            return value
        source = self.producers.get(value)
        if source and source.op == "extent" and value.dtype == FLOAT64 and is_float(dtype):
            return self.number(source.attributes_as(ExtentValue).value, dtype)
        return self.add("astype", value, attributes=ToType(dtype))

    def reshape(self, value: Value, shape: Shape) -> Value:
        return self._in_shape("reshape", value, shape)

    def broadcast(self, value: Value, shape: Shape) -> Value:
        return self._in_shape("broadcast_to", value, shape)

    def _in_shape(self, op: str, value: Value, shape: Shape) -> Value:
        return (
            value if agree(value.shape, shape) else self.add(op, value, attributes=ToShape(shape))
        )


def number(value: complex, dtype: DType) -> Value:
    return constant(np.array(value, dtype))


# rule(builder, node) gives the values that replace a node's results, or None to keep the node.
Rule: TypeAlias = Callable[[Builder, Node], Sequence[Value] | None]


def rewritten(function: Function, rule: Rule) -> Function:
    builder = Builder()
    replaced: dict[Value, Value] = {}
    for node in function.nodes:
        if replaced and not replaced.keys().isdisjoint(node.inputs):
            inputs = tuple([replaced.get(value, value) for value in node.inputs])
            node = Node(node.op, inputs, node.attributes, node.outputs)
        results = rule(builder, node)
        if results is None:
            builder.keep(node)
            continue
        for old, new in zip(node.outputs, results, strict=True):
            assert old.spec == new.spec, f"{rule} turned {node.op}'s {old} into {new}"
            replaced[old] = new
    outputs = [replaced.get(value, value) for value in function.outputs]
    return Function(function.inputs, builder.nodes, outputs)


def verify(function: Function) -> None:
    """Every value is made before it is read, and has the spec that its operator gives it."""
    made = set(function.inputs)
    for node in (*function.nodes, Node("", function.outputs, NO_ATTRIBUTES, ())):
        if any(value.data is None and value not in made for value in node.inputs):
            raise ModelError(f"{node.op or 'an output'} reads a value that nothing has made")
        if node.op:
            specs = ops.get(node.op).infer([value.spec for value in node.inputs], node.attributes)
            if list(specs) != [value.spec for value in node.outputs]:
                raise ModelError(f"{node.op} gives {specs}, not {node.outputs}")
        made.update(node.outputs)
