"""Lets one loop store a result in several places."""

from strida.compiler.ir import Function, Node, Value
from strida.ops import elementwise
from strida.ops.attributes import MemoryOrder


def copy_repeated_outputs(function: Function) -> Function:
    """Each output needs memory of its own, and a copy that is a node can join its value's loop.

    A recurrent layer's state is both carried and stacked. A launch to copy it would draw all of it
    into one core's cache at every step.
    """
    if len(set(function.outputs)) == len(function.outputs):
        return function
    computed = {node.outputs[0] for node in function.nodes if node.op in elementwise.OPERATORS}
    nodes, outputs = list(function.nodes), list(function.outputs)
    latest: dict[Value, Value] = {}  # Copies form a chain, since a node joins only one reader.
    for position, value in enumerate(function.outputs):
        if value in computed and value in latest:
            outputs[position] = Value(value.spec)
            nodes.append(Node("copy", (latest[value],), MemoryOrder("C"), (outputs[position],)))
        latest[value] = outputs[position]
    return Function(function.inputs, nodes, tuple(outputs))
