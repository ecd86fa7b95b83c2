"""Matches expressions in a function against patterns."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

from strida.compiler.ir import Builder, Function, Node, Value
from strida.core.dims import agree
from strida.core.spec import stored_part
from strida.ops import traits


class Dataflow:
    """The node that makes each value of a function, and the nodes that read it."""

    def __init__(self, function: Function) -> None:
        self.producers = {value: node for node in function.nodes for value in node.outputs}
        # A reader is known by its first result. None stands for the function's caller.
        self._readers: dict[Value, list[Value | None]] = defaultdict(list)
        for node in function.nodes:
            for value in node.inputs:
                self._readers[value].append(node.outputs[0])
        for value in function.outputs:
            self._readers[value].append(None)

    def readers(self, value: Value) -> Sequence[Value | None]:
        return self._readers.get(value, ())

    def is_private(self, node: Node, group: set[Value]) -> bool:
        """Whether a node's results are read only by the nodes that make the values in `group`."""
        return all(group.issuperset(self.readers(value)) for value in node.outputs)


class Wildcard:
    """A pattern that any value matches."""


class Call:
    """A pattern for the first result of an operator."""

    def __init__(self, op: str, *operands: "Pattern") -> None:
        self.op, self.operands = op, operands


class OneOf:
    """A pattern with alternatives."""

    def __init__(self, *options: "Pattern") -> None:
        self.options = options


# A number stands for a constant that is filled with it.
Pattern: TypeAlias = Wildcard | Call | OneOf | float
# The value that each part of a pattern matched. A part that occurs twice is the same value twice.
Bindings: TypeAlias = Mapping[Pattern, Value]


def matches(flow: Dataflow, pattern: Pattern, value: Value, bound: Bindings) -> Iterator[Bindings]:
    """Each way in which a value matches. Attributes and shapes are the caller's to check."""
    if isinstance(pattern, Call):
        yield from _call_matches(flow, pattern, _before_broadcasts(flow, value), bound)
    elif isinstance(pattern, OneOf):
        for option in pattern.options:
            yield from matches(flow, option, value, bound)
    elif isinstance(pattern, Wildcard):
        if bound.get(pattern, value) is value:
            yield {**bound, pattern: value}
    elif _is_filled_with(value, pattern):
        yield bound


def _call_matches(flow: Dataflow, call: Call, value: Value, bound: Bindings) -> Iterator[Bindings]:
    if call in bound:
        if bound[call] is value:
            yield bound
        return
    node = flow.producers.get(value)
    if node is None or node.op != call.op or value is not node.outputs[0]:
        return
    is_commutative = call.op in traits.COMMUTATIVE
    for inputs in (node.inputs, node.inputs[::-1]) if is_commutative else (node.inputs,):
        yield from _all_match(flow, call.operands, inputs, {**bound, call: value})


def _all_match(
    flow: Dataflow, patterns: Sequence[Pattern], values: Sequence[Value], bound: Bindings
) -> Iterator[Bindings]:
    if not patterns:
        yield bound
        return
    for extended in matches(flow, patterns[0], values[0], bound):
        yield from _all_match(flow, patterns[1:], values[1:], extended)


def _is_filled_with(value: Value, number: float) -> bool:
    if value.data is None:
        return False
    stored = stored_part(value.data)
    return stored.size == 1 and stored.item() == number


def _before_broadcasts(flow: Dataflow, value: Value) -> Value:
    """Looks through the views that an elementwise reader would broadcast alike."""
    while (node := flow.producers.get(value)) and _only_broadcasts(node):
        value = node.inputs[0]
    return value


def _only_broadcasts(node: Node) -> bool:
    if node.op != "reshape":
        return node.op == "broadcast_to"
    short, long = sorted([node.inputs[0].shape, node.outputs[0].shape], key=len)
    return agree(long[len(long) - len(short) :], short)


def enclosed_nodes(flow: Dataflow, root: Value, inputs: Sequence[Value]) -> list[Node] | None:
    """The nodes between some inputs and a root. None if another node needs one of them."""
    inside, pending = {root}, [root]
    while pending:
        for value in flow.producers[pending.pop()].inputs:
            if value in flow.producers and value not in inside and value not in inputs:
                inside.add(value)
                pending.append(value)
    nodes = [flow.producers[value] for value in inside if value is not root]
    return nodes if all(flow.is_private(node, inside) for node in nodes) else None


def ending_in(result: Value, builder: Builder) -> list[Node]:
    """A builder's nodes, with the last making an existing value, so that its readers can stay."""
    *nodes, last = builder.nodes
    assert last.outputs[0].spec == result.spec
    return [*nodes, last._replace(outputs=(result,))]


def with_replacements(function: Function, replacements: Mapping[Value, Sequence[Node]]) -> Function:
    """Puts nodes in the place of the one that makes a value. The last must make that value."""
    nodes = [new for old in function.nodes for new in replacements.get(old.outputs[0], (old,))]
    return Function(function.inputs, nodes, function.outputs)
