"""Zeroes the subnormal numbers of a bias, where only a product's operands could show them.

Weight decay leaves the dead channels of a trained network with such biases. On Intel's processors
each multiplication of one in the activation costs a hundred cycles, though the next product takes
the outcome as zero.
"""

from collections import defaultdict

import numpy as np

from strida.compiler.ir import Builder, Function, Node, Value, constant, rewritten
from strida.core.dtypes import FLOAT32
from strida.ops import traits

SMALLEST_NORMAL = np.finfo(FLOAT32).smallest_normal


def flush_subnormal_biases(function: Function) -> Function:
    if not any(map(_subnormal_bias, function.nodes)):
        return function
    unseen = _seen_only_by_products(function)

    def flush(builder: Builder, node: Node) -> list[Value] | None:
        if node.outputs[0] not in unseen or not (bias := _subnormal_bias(node)):
            return None
        assert bias.data is not None
        flushed = constant(np.where(np.abs(bias.data) < SMALLEST_NORMAL, 0, bias.data))
        return [builder.add("add", *(flushed if x is bias else x for x in node.inputs))]

    return rewritten(function, flush)


def _subnormal_bias(node: Node) -> Value | None:
    for x in node.inputs if node.op == "add" else ():
        is_bias = x.data is not None and x.dtype == FLOAT32 and x.spec.size == max((1, *x.shape))
        if x.data is not None and is_bias and x.data[np.abs(x.data) < SMALLEST_NORMAL].any():
            return x
    return None


def _seen_only_by_products(function: Function) -> set[Value]:
    """The values in which a subnormal change reaches nothing else, and is no larger by then."""
    producers = {value: node for node in function.nodes for value in node.outputs}
    is_seen = defaultdict(bool, dict.fromkeys(function.outputs, True))

    def is_small(value: Value) -> bool:
        """Whether it is a gate, a gate doubled as in GELU, or a constant no larger than those."""
        if value.data is not None:
            return value.data.size == 1 and abs(value.data.item()) <= 2
        node = producers.get(value)
        if node and node.op == "add" and node.inputs[0] is node.inputs[1]:
            node = producers.get(node.inputs[0])
        return node is not None and node.op in traits.GATE

    for node in reversed(function.nodes):
        for position, value in enumerate(node.inputs):
            if node.op in traits.NONEXPANSIVE or (
                node.op == "multiply" and is_small(node.inputs[1 - position])
            ):
                is_seen[value] |= is_seen[node.outputs[0]]
            elif node.op not in traits.FLUSHES_SUBNORMALS and node.op not in traits.GATE:
                is_seen[value] = True
    return {value for value in producers if not is_seen[value]}
