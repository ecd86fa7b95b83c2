"""Moves the constants that a branch or a loop captures into its subgraphs.

There they fold, and a product can pack them once, as it does outside.
"""

from strida.compiler.control import Scan, While, subgraphs
from strida.compiler.ir import Function, Node, Value


def sink_constant_captures(node: Node) -> Node:
    attributes = node.attributes
    if isinstance(attributes, Scan):
        first = attributes.carried + attributes.scanned
    else:
        first = len(node.outputs) if isinstance(attributes, While) else 1
    captures = node.inputs[first:]
    sunk = {name: _with_constants(each, captures) for name, each in subgraphs(attributes).items()}
    inputs = (*node.inputs[:first], *(value for value in captures if value.data is None))
    return node._replace(inputs=inputs, attributes=attributes._replace(**sunk))


def _with_constants(function: Function, captures: tuple[Value, ...]) -> Function:
    own = function.inputs[len(function.inputs) - len(captures) :]
    known = {x: outer for x, outer in zip(own, captures, strict=True) if outer.data is not None}
    nodes = [
        node._replace(inputs=tuple([known.get(x, x) for x in node.inputs]))
        for node in function.nodes
    ]
    inputs = [x for x in function.inputs if x not in known]
    return Function(inputs, nodes, [known.get(y, y) for y in function.outputs])
