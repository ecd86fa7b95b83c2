"""Keeps convolutions from Winograd's method, which rounds more, and spreads a NaN."""

from strida.graph.ir import Function
from strida.ops.convolution import Convolution


def with_direct_convolutions(function: Function) -> Function:
    nodes = [
        node._replace(attributes=tuple(Convolution(*node.attributes)._replace(is_direct=True)))
        if node.op == "conv"
        else node
        for node in function.nodes
    ]
    return Function(function.inputs, nodes, function.outputs)
