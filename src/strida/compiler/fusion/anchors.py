"""Fuses elementwise loops into an *anchor*: pooling, its gradient, a convolution or a matmul.

A prologue is computed as the anchor loads its input, and an epilogue as it stores its result.
"""

from collections import defaultdict
from collections.abc import Sequence

from strida.compiler.ir import Function, Node, Value
from strida.kernel.lib import evaluation
from strida.ops import traits
from strida.ops.computation import Fused, LoopFusion
from strida.ops.pooling.attributes import position_of_dy

# Pooling loads an element once for each row of windows over it, and unrolls its loads.
MOST_PROLOGUE_COST = 6
MOST_EPILOGUE_COST = 100


def possible_epilogues(function: Function) -> set[Value]:
    """The values that come from an anchor by way of values that only elementwise nodes read.

    A gate such as x * sigmoid(x) reads its x twice.
    """
    stored = {x for node in function.nodes if node.op not in traits.FUSIBLE for x in node.inputs}
    found: set[Value] = set()
    for node in function.nodes:
        y = node.outputs[0]
        if node.op not in traits.FUSIBLE:
            found.update(node.outputs if _is_anchor(node) and len(node.outputs) == 1 else ())
        elif any(x in found and x not in stored and x.shape == y.shape for x in node.inputs):
            found.add(y)
    return found


def _is_map(node: Node, most_cost: int) -> bool:
    loop = node.attributes
    if not isinstance(loop, LoopFusion) or loop.axes or loop.computation.counters:
        return False
    return evaluation.cost(loop.computation) <= most_cost


def _computed_input(anchor: Node) -> int:
    """The position of the input that a loop may stand in for: x, or for a gradient dy."""
    return position_of_dy(len(anchor.inputs)) if anchor.op in traits.POOLING_GRADIENT else 0


def _is_anchor(node: Node) -> bool:
    y = node.outputs[0]
    return node.op in traits.TAKES_EPILOGUE and y.dtype.kind != "c" and 0 not in y.shape


class _Joiner:
    """A loop that an anchor takes leaves its slot empty. The fused node runs in the later slot."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Value]) -> None:
        self.slots: list[Node | None] = [*nodes, None]  # The last stands for the function's end.
        self.producers = {value: n for n, node in enumerate(nodes) for value in node.outputs}
        self.readers: dict[Value, list[int]] = defaultdict(list)
        for position, inputs in enumerate([*(node.inputs for node in nodes), outputs]):
            for value in dict.fromkeys(inputs):
                self.readers[value].append(position)

    def join(self, position: int, anchor: Node) -> None:
        before, after = self._take_prologue(position, anchor), self._take_epilogue(anchor)
        if before or after:
            readers = self.readers[anchor.outputs[0]]
            self.slots[position] = None
            self.slots[readers[0] if after else position] = _fused(
                before, anchor, after, len(readers) > 1
            )

    def _take_prologue(self, position: int, anchor: Node) -> Node | None:
        x = anchor.inputs[_computed_input(anchor)]
        is_only_reader = self.readers[x] == [position] and anchor.inputs.count(x) == 1
        if not (anchor.op in traits.TAKES_PROLOGUE and is_only_reader and x in self.producers):
            return None
        loop = self.slots[self.producers[x]]
        if not (loop and _is_map(loop, MOST_PROLOGUE_COST)):
            return None
        if len(loop.outputs) > 1 or loop.inputs[0].shape != x.shape:
            return None
        self.slots[self.producers[x]] = None
        return loop

    def _take_epilogue(self, anchor: Node) -> Node | None:
        if len(anchor.outputs) > 1:
            return None
        (y,) = anchor.outputs
        loop = self.slots[self.readers[y][0]]
        if not (loop and _is_map(loop, MOST_EPILOGUE_COST) and loop.outputs[0].shape == y.shape):
            return None
        self.slots[self.readers[y][0]] = None
        return loop


def fuse_prologues_and_epilogues(function: Function) -> Function:
    joiner = _Joiner(function.nodes, function.outputs)
    for position, node in enumerate(function.nodes):
        if _is_anchor(node):
            joiner.join(position, node)
    nodes = [node for node in joiner.slots if node is not None]
    return Function(function.inputs, nodes, function.outputs)


def _fused(before: Node | None, anchor: Node, after: Node | None, stores_result: bool) -> Node:
    inputs, outputs, following = anchor.inputs, anchor.outputs, None
    if before is not None:
        place = _computed_input(anchor)
        inputs = inputs[:place] + before.inputs + inputs[place + 1 :]
    if after is not None:
        place = after.inputs.index(anchor.outputs[0])
        following = after.attributes_as(LoopFusion).computation.with_input_first(place)
        inputs += after.inputs[:place] + after.inputs[place + 1 :]
        outputs = after.outputs
        if stores_result:
            following = following._replace(outputs=(0, *following.outputs))
            outputs = anchor.outputs + outputs
    leading = before.attributes_as(LoopFusion).computation if before else None
    fused = Fused(anchor.attributes, leading, following)
    return Node(anchor.op, inputs, fused, outputs, tuple(n for n in (before, anchor, after) if n))
