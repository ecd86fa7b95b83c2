"""Keeps convolutions from Winograd's method, which rounds more than a direct sum."""

from strida.compiler.ir import Function
from strida.ops.convolution import CONVOLUTIONS


def with_direct_convolutions(function: Function) -> Function:
    nodes = [
        node._replace(attributes=(*node.attributes[:-1], True))  # The last is `is_direct`.
        if node.op in CONVOLUTIONS
        else node
        for node in function.nodes
    ]
    return Function(function.inputs, nodes, function.outputs)
