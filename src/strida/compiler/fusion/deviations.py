"""Computes x minus its mean again in each loop that needs it, to save storing it.

Batch norm reads the deviations in several loops, which must each go over an array anyway.
"""

from strida.compiler.fusion.fusible import can_revisit, reductions_behind
from strida.compiler.ir import Function, Node, Value
from strida.compiler.passes.dead_code import remove_dead_code
from strida.ops import traits


def recompute_deviations(function: Function) -> Function:
    if not (shared := _deviations(function)):
        return function
    nodes = []
    for node in function.nodes:
        if node.op in traits.FUSIBLE and not shared.keys().isdisjoint(node.inputs):
            nodes += _after_own_copies(node, shared)
        else:
            nodes.append(node)
    return remove_dead_code(Function(function.inputs, nodes, function.outputs))


def _deviations(function: Function) -> dict[Value, Node]:
    """Each x minus a reduction of x that needs a loop of its own, and scalings of those."""
    reductions = reductions_behind(function.nodes)
    found: dict[Value, Node] = {}
    for node in function.nodes:
        if node.op == "subtract" and (reduction := reductions.get(node.inputs[1])):
            x, mean = node.inputs
            if reduction.inputs[0] is x and not can_revisit(x.shape, mean.shape):
                found[node.outputs[0]] = node
        elif node.op == "multiply" and (source := found.get(node.inputs[0])):
            factor = node.inputs[1]
            if source.op == "subtract" and factor.shape == source.inputs[1].shape:
                found[node.outputs[0]] = node
    return found


def _after_own_copies(node: Node, shared: dict[Value, Node]) -> list[Node]:
    """The node, after copies of the shared nodes that it reads."""
    own = {x: Value(x.spec) for x in node.inputs if x in shared}
    nodes = []
    for x, copy in own.items():
        nodes += _after_own_copies(shared[x]._replace(outputs=(copy,)), shared)
    return [*nodes, node._replace(inputs=tuple([own.get(x, x) for x in node.inputs]))]
