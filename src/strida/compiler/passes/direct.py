"""Keeps convolutions from Winograd's method, which rounds more than a direct sum."""

from strida.compiler.ir import Function
from strida.ops.convolution import Convolution, WeightGradient


def with_direct_convolutions(function: Function) -> Function:
    nodes = [
        node._replace(attributes=node.attributes._replace(is_direct=True))
        if isinstance(node.attributes, (Convolution, WeightGradient))
        else node
        for node in function.nodes
    ]
    return Function(function.inputs, nodes, function.outputs)
