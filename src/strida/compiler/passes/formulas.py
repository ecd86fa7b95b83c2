"""Writes out the operators that have a formula in plainer ones, unless a kernel computes them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from strida.compiler.ir import Builder, Function, Node, Value, constant, rewritten
from strida.core.device import Device
from strida.core.dtypes import FLOAT32
from strida.ops import dot_product_attention, quantised, traits
from strida.ops.attributes import Attributes
from strida.ops.dot_product_attention import BACKWARD, Causality
from strida.ops.emitting import Operators

WITH_FORMULAS = frozenset([*dot_product_attention.FORMULAS, *quantised.FORMULAS])


def expanding_formulas(device: Device) -> Callable[[Function], Function]:
    """The pass for a device, which leaves the nodes that it has a kernel for."""

    def expand_formulas(function: Function) -> Function:
        return _expanded(function, lambda node: _suits_a_kernel(node, device))

    return expand_formulas


def expand_formulas_for_export(function: Function) -> Function:
    """ONNX convolves bytes, but no wider integers."""
    return _expanded(function, lambda node: node.op == "conv_integer")


def _expanded(function: Function, stays: Callable[[Node], bool]) -> Function:
    def expand(b: Builder, node: Node) -> Any:
        if node.op not in WITH_FORMULAS or stays(node):
            return None
        f, inputs = Operators(functools.partial(_added, b)), list[Any](node.inputs)
        if node.op in quantised.FORMULAS:
            return [quantised.FORMULAS[node.op](f, inputs, node.attributes)]
        is_causal = node.attributes_as(Causality).is_causal
        return dot_product_attention.FORMULAS[node.op](f, inputs, is_causal)

    is_present = any(node.op in WITH_FORMULAS for node in function.nodes)
    return rewritten(function, expand) if is_present else function


def _suits_a_kernel(node: Node, device: Device) -> bool:
    if not (device.has_kernel(node.op) or node.op in traits.FUSIBLE):
        return False
    blocks = node.attributes
    if isinstance(blocks, quantised.Blocks) and not blocks.are_whole_words(
        node.inputs[0].shape[-1]
    ):
        return False
    is_gradient = node.op == BACKWARD and node.inputs[0].dtype == FLOAT32
    has_kernel = is_gradient or node.op in quantised.FORMULAS
    return has_kernel and all(0 not in x.shape for x in node.inputs)


def _added(b: Builder, op: str, inputs: Sequence[Any], attributes: Attributes) -> Value:
    values = [x if isinstance(x, Value) else constant(x) for x in inputs]
    return b.add(op, *values, attributes=attributes)
