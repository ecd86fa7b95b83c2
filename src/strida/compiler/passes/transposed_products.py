"""Swaps the operands of a product that is only read transposed, as a linear layer's gradient is.

Its result then lies in the order in which it is used.
"""

from collections import Counter

from strida.compiler.ir import Builder, Function, Node, Value, rewritten
from strida.ops.attributes import Permutation

SWAPPED = Permutation((1, 0))


def swap_transposed_products(function: Function) -> Function:
    reads = Counter([*(x for node in function.nodes for x in node.inputs), *function.outputs])

    def swap(builder: Builder, node: Node) -> list[Value] | None:
        if node.op != "permute_dims" or node.attributes != SWAPPED:
            return None
        product = builder.producers.get(node.inputs[0])
        if product is None or product.op != "matmul" or reads[node.inputs[0]] > 1:
            return None
        if product.inputs[1].data is not None:  # A constant on the right is packed only once.
            return None
        left, right = (builder.add("permute_dims", x, attributes=SWAPPED) for x in product.inputs)
        return [builder.add("matmul", right, left)]

    return rewritten(function, swap)
