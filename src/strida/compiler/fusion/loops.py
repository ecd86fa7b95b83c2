"""Groups elementwise nodes and folds into loops.

Going backward through the function, a node joins the group of its earliest reader if it fits. A
group runs where its last node stood, so all other readers come later and no cycle can form.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable

from strida.compiler.fusion.anchors import joined_to_anchors, possible_epilogues
from strida.compiler.fusion.attention import joined_attention
from strida.compiler.ir import Function, Node, Value
from strida.compiler.passes.dead_code import remove_dead_code
from strida.core.dtypes import DType
from strida.core.spec import Shape
from strida.kernel.lib import scalar
from strida.ops import traits
from strida.ops.attributes import reduced_axes
from strida.ops.computation import Computation, LoopFusion, Term

MOST_FUSED_NODES = 48
# A fold's result is used in the same loop only if what it covers stays in the cache meanwhile.
LONGEST_REVISITED_ROW = 2**15


def fuse(function: Function, optimize: bool) -> Function:
    """Without `optimize`, each node that a loop can compute gets a loop of its own."""
    counters = {node.outputs[0] for node in function.nodes if node.op == "positions"}
    function = _with_own_deviations(function) if optimize else function
    groups = _grouped(function, MOST_FUSED_NODES if optimize else 1, LONGEST_REVISITED_ROW)
    nodes = [group if isinstance(group, tuple) else group.as_node(counters) for group in groups]
    if optimize:
        nodes = joined_to_anchors(joined_attention(nodes, function.outputs), function.outputs)
    return Function(function.inputs, nodes, function.outputs)


def without_revisits(loop: Node) -> list[Node]:
    """A loop as several, none of which goes over a row again after folding it."""
    counters = {loop.inputs[n] for n in loop.attributes_as(LoopFusion).computation.counters}
    groups = _grouped(
        Function(loop.inputs, loop.parts, loop.outputs), MOST_FUSED_NODES, longest_row=0
    )
    return [group if isinstance(group, tuple) else group.as_node(counters) for group in groups]


@functools.cache
def _has_rule(op: str, types: tuple[DType, ...], result: DType) -> bool:
    if result.kind == "c" or any(dtype.kind == "c" for dtype in types):
        return False
    return op in traits.REDUCTION or (op in traits.FUSIBLE and scalar.has_rule(op, types))


def _is_fusible(node: Node) -> bool:
    result = node.outputs[0]
    types = tuple([value.dtype for value in node.inputs])
    return _has_rule(node.op, types, result.dtype) and 0 not in result.shape


class _Group:
    """Nodes of one shape, and of that shape after a fold. They are collected last first."""

    def __init__(self, position: int, shape: Shape) -> None:
        self.position, self.shape = position, shape
        self.folded_shape: Shape | None = None
        self.axes: tuple[int, ...] = ()
        self.nodes: list[Node] = []
        self.outputs: list[Value] = []
        self.spread: set[Value] = set()  # The values that something of the whole shape depends on.

    def fits(self, node: Node, fold: Node | None, longest_row: int) -> bool:
        """`fold` is the node itself or the one that it is computed from, if it has that shape."""
        result = node.outputs[0]
        if result.shape == self.shape and (fold is not node or self.folded_shape is None):
            return True
        is_spread = result in self.spread
        if fold is None:
            return result.shape == self.folded_shape and not is_spread
        if fold.inputs[0].shape != self.shape or self.folded_shape not in (None, result.shape):
            return False
        return not is_spread or _can_revisit(self.shape, result.shape, longest_row)

    def add(self, node: Node, fold: Node | None, is_output: bool) -> None:
        result = node.outputs[0]
        if fold is not None and (fold is node or result.shape != self.shape):
            if result.shape == self.shape:
                self.spread.clear()  # All the nodes so far come after the fold.
            self.shape, self.folded_shape = fold.inputs[0].shape, result.shape
            self.axes = reduced_axes(fold.attributes)
        self.nodes.append(node)
        if is_output:
            self.outputs.append(result)
        if result.shape == self.shape or result in self.spread:
            self.spread.update(node.inputs)

    def as_node(self, counters: set[Value]) -> Node:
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


def _can_revisit(shape: Shape, folded: Shape, longest_row: int) -> bool:
    first = next(axis for axis, size in enumerate(shape) if size != folded[axis])
    return math.prod(folded[first:]) == 1 and math.prod(shape[first:]) <= longest_row


def _with_own_deviations(function: Function) -> Function:
    """Each reader of x minus its mean subtracts for itself, if several loops must read x anyway.

    It also repeats a scaling of those deviations by a factor of the mean's shape.
    """
    folds = _folds_behind(function.nodes)
    shared: dict[Value, Node] = {}
    for node in function.nodes:
        if node.op == "subtract" and (fold := folds.get(node.inputs[1])):
            x, mean = node.inputs
            if fold.inputs[0] is x and not _can_revisit(x.shape, mean.shape, LONGEST_REVISITED_ROW):
                shared[node.outputs[0]] = node
        elif node.op == "multiply" and (source := shared.get(node.inputs[0])):
            factor = node.inputs[1]
            if source.op == "subtract" and factor.shape == source.inputs[1].shape:
                shared[node.outputs[0]] = node

    nodes = []
    for node in function.nodes:
        if node.op in traits.FUSIBLE and not shared.keys().isdisjoint(node.inputs):
            nodes += _after_own_copies(node, shared)
        else:
            nodes.append(node)
    return (
        remove_dead_code(Function(function.inputs, nodes, function.outputs)) if shared else function
    )


def _after_own_copies(node: Node, shared: dict[Value, Node]) -> list[Node]:
    """The node, after copies of the shared nodes that it reads."""
    own = {x: Value(x.spec) for x in node.inputs if x in shared}
    nodes = []
    for x, copy in own.items():
        nodes += _after_own_copies(shared[x]._replace(outputs=(copy,)), shared)
    return [*nodes, node._replace(inputs=tuple([own.get(x, x) for x in node.inputs]))]


def _folds_behind(nodes: Iterable[Node]) -> dict[Value, Node]:
    folds: dict[Value, Node] = {}
    for node in nodes:
        if node.op in traits.REDUCTION:
            folds[node.outputs[0]] = node
        elif node.op in traits.FUSIBLE:
            for value in node.inputs:
                if value in folds and value.shape == node.outputs[0].shape:
                    folds[node.outputs[0]] = folds[value]
    return folds


def _grouped(function: Function, most_nodes: int, longest_row: int) -> list[_Group | Node]:
    folds, end = _folds_behind(function.nodes), len(function.nodes)
    placed: dict[int, _Group | Node] = {}
    epilogues = possible_epilogues(function)
    readers: dict[Value, set[int]] = defaultdict(set, {value: {end} for value in function.outputs})
    for position in reversed(range(end)):
        node = function.nodes[position]
        result = node.outputs[0]
        group = _group_for(
            node, position, readers[result], placed, folds.get(result), (most_nodes, longest_row)
        )
        # Stored for later anyway, it is better written by its anchor than copied by a fold.
        if group and group.axes and result in epilogues and len(readers[result]) > 1:
            group = _Group(position, result.shape)
        if group is not None:
            position = group.position
            group.add(node, folds.get(result), is_output=readers[result] != {position})
        placed[position] = group or node
        for value in node.inputs:
            readers[value].add(position)
    return [placed[position] for position in sorted(placed)]


def _group_for(
    node: Node,
    position: int,
    readers: set[int],
    placed: dict[int, _Group | Node],
    fold: Node | None,
    limits: tuple[int, int],
) -> _Group | None:
    most_nodes, longest_row = limits
    if not _is_fusible(node):
        return None
    # A broadcast is free as a view, so it joins a loop only if it need not be stored.
    is_view, earliest = node.op == "broadcast_to", placed.get(min(readers))
    has_room = isinstance(earliest, _Group) and len(earliest.nodes) < most_nodes
    if has_room and not (is_view and len(readers) > 1):
        assert isinstance(earliest, _Group)
        if earliest.fits(node, fold, longest_row):
            return earliest
    return None if is_view else _Group(position, node.outputs[0].shape)
