"""Groups elementwise nodes and reductions into loops.

Going backward through the function, a node joins the group of its earliest reader if it fits. A
reduction that does not may join a *sibling*, which reduces the same array along the same axes. A
group runs where its last node stood, and never after a reader of its nodes, so no cycle can form.
"""

from collections import defaultdict
from collections.abc import Container, Mapping

from strida.compiler.fusion.anchors import possible_epilogues
from strida.compiler.fusion.fusible import (
    LONGEST_REVISITED_ROW,
    MOST_FUSED_NODES,
    can_revisit,
    is_fusible,
    reductions_behind,
)
from strida.compiler.ir import Function, Node, Value
from strida.core.dims import is_surely_same
from strida.core.shapes import are_equal
from strida.core.spec import Shape
from strida.ops import traits
from strida.ops.attributes import reduced_axes
from strida.ops.computation import Computation, LoopFusion, Term


def fuse_loops(
    function: Function,
    counters: Container[Value],
    most_nodes: int = MOST_FUSED_NODES,
    longest_row: int = LONGEST_REVISITED_ROW,
) -> Function:
    """`counters` are the results of `positions`, which a loop computes and need not load."""
    groups = _grouped(function, most_nodes, longest_row)
    nodes = [group.as_node(counters) if isinstance(group, _Group) else group for group in groups]
    return Function(function.inputs, nodes, function.outputs)


def without_revisits(loop: Node) -> tuple[Node, ...]:
    """A loop as several, none of which goes over a row again after reducing it."""
    counters = {loop.inputs[n] for n in loop.attributes_as(LoopFusion).computation.counters}
    function = Function(loop.inputs, loop.parts, loop.outputs)
    return fuse_loops(function, counters, longest_row=0).nodes


class _Group:
    """The nodes of one loop, last first. Each has its shape, or that shape after a reduction."""

    def __init__(self, position: int, shape: Shape) -> None:
        self.position, self.shape = position, shape
        self.reduced_shape: Shape | None = None
        self.axes: tuple[int, ...] = ()
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self.spread: set[Value] = set()  # The values that something of the whole shape depends on.

    def fits(self, node: Node, reduction: Node | None, longest_row: int) -> bool:
        """`reduction` is the one that the node is or is computed from, if it has its shape."""
        result = node.outputs[0]
        has_whole_shape = are_equal(result.shape, self.shape)
        if has_whole_shape and (reduction is not node or self.reduced_shape is None):
            return True
        is_spread = result in self.spread
        if reduction is None:
            return result.shape == self.reduced_shape and not is_spread
        has_same_axes = self.reduced_shape in (None, result.shape)
        if reduction.inputs[0].shape != self.shape or not has_same_axes:
            return False
        return not is_spread or can_revisit(self.shape, result.shape, longest_row)

    def is_epilogue_after(self, quantize: Node) -> bool:
        """Whether it can follow this node in an anchor's epilogue, and still store only bytes.

        If not, the node's bytes are the smallest value to put in memory between the two.
        """
        others = [node for node in self.nodes[1:] if node.op == "quantize"]
        return not self.axes and self.nodes[0].op == quantize.op and not others

    def add(self, node: Node, reduction: Node | None, is_output: bool) -> None:
        result = node.outputs[0]
        if reduction is not None and (reduction is node or result.shape != self.shape):
            if result.shape == self.shape:
                self.spread.clear()  # All the nodes so far come after the reduction.
            self.shape, self.reduced_shape = reduction.inputs[0].shape, result.shape
            self.axes = reduced_axes(reduction.attributes)
        self.nodes.append(node)
        if is_output:
            self.outputs.append(result)
        if result.shape == self.shape or result in self.spread:
            self.spread.update(node.inputs)

    def as_node(self, counters: Container[Value]) -> Node:
        nodes = self.nodes[::-1]
        made = {node.outputs[0] for node in nodes}
        inputs = list({v: None for node in nodes for v in node.inputs if v not in made})
        numbers = {value: n for n, value in enumerate(inputs)}
        terms = []
        for node in nodes:
            result, operands = node.outputs[0], tuple([numbers[value] for value in node.inputs])
            terms.append(Term(node.op, operands, result.dtype, result.shape != self.shape))
            numbers[result] = len(numbers)
        computation = Computation(
            tuple([value.dtype for value in inputs]),
            tuple(terms),
            tuple([numbers[value] for value in self.outputs]),
            tuple([n for n, value in enumerate(inputs) if value in counters]),
        )
        loop = LoopFusion(computation, self.shape, self.axes)
        return Node("loop_fusion", tuple(inputs), loop, tuple(self.outputs), tuple(nodes))


def _reads_of(
    reduction: Node | None, producers: Mapping[Value, Node]
) -> list[tuple[Value, tuple[int, ...]]]:
    """A reduction's operand and the arrays that this is made from directly, each with the axes."""
    if reduction is None:
        return []
    (operand,), axes = reduction.inputs, reduced_axes(reduction.attributes)
    producer = producers.get(operand)
    sources = producer.inputs if producer and producer.op in traits.FUSIBLE else ()
    return [
        (each, axes) for each in (operand, *sources) if is_surely_same(each.shape, operand.shape)
    ]


def _grouped(function: Function, most_nodes: int, longest_row: int) -> list[_Group | Node]:
    """The loops, and the nodes that are in none, in the order in which they run."""
    reductions, epilogues = reductions_behind(function.nodes), possible_epilogues(function)
    end = len(function.nodes)
    placed: dict[int, _Group | Node] = {}  # By the position at which each runs.
    readers: dict[Value, set[int]] = defaultdict(set, {value: {end} for value in function.outputs})

    producers = {node.outputs[0]: node for node in function.nodes}
    siblings: dict[tuple[Value, tuple[int, ...]], _Group] = {}

    def sibling_of(node: Node) -> _Group | None:
        result = node.outputs[0]
        reduction = reductions.get(result)
        for key in _reads_of(reduction, producers):
            group = siblings.get(key)
            is_open = group and group.position < min(readers[result])
            if group and is_open and len(group.nodes) < most_nodes:
                return group if group.fits(node, reduction, longest_row) else None
        return None

    def group_for(node: Node, position: int) -> _Group | None:
        result = node.outputs[0]
        is_view, is_shared = node.op == "broadcast_to", len(readers[result]) > 1
        earliest = placed.get(min(readers[result]))
        # A broadcast is free as a view, so it joins a loop only if it need not be stored.
        if (
            not isinstance(earliest, _Group)
            or len(earliest.nodes) >= most_nodes
            or (is_view and is_shared)
            or not earliest.fits(node, reductions.get(result), longest_row)
        ):
            return None if is_view else sibling_of(node) or _Group(position, result.shape)
        # Stored for later anyway, it is better written by its anchor than copied by a reduction.
        if earliest.axes and result in epilogues and is_shared:
            return _Group(position, result.shape)
        if node.op == "quantize" and result in epilogues and not earliest.is_epilogue_after(node):
            return _Group(position, result.shape)
        return earliest

    for position in reversed(range(end)):
        node = function.nodes[position]
        result = node.outputs[0]
        group = group_for(node, position) if is_fusible(node) else None
        if group is not None:
            position = group.position
            group.add(node, reductions.get(result), is_output=readers[result] != {position})
            siblings.update(dict.fromkeys(_reads_of(reductions.get(result), producers), group))
        placed[position] = group or node
        for value in node.inputs:
            readers[value].add(position)
    return [placed[position] for position in sorted(placed)]
