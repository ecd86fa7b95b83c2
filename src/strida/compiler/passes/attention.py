"""Writes `dot_product_attention` out, and its gradient too unless a kernel computes that."""

import functools
from collections.abc import Sequence
from typing import Any

from strida.compiler.ir import Builder, Function, Node, Value, constant, rewritten
from strida.core.dtypes import FLOAT32
from strida.ops.attributes import Attributes
from strida.ops.dot_product_attention import BACKWARD, FORMULAS, Causality
from strida.ops.emitting import Operators


def expand_attention(function: Function) -> Function:
    return _expanded(function, keeps_gradient=False)


def expand_forward_attention(function: Function) -> Function:
    """As `expand_attention`, for a device that has a kernel for the gradient in float32."""
    return _expanded(function, keeps_gradient=True)


def _expanded(function: Function, keeps_gradient: bool) -> Function:
    def expand(b: Builder, node: Node) -> Any:
        if node.op not in FORMULAS:
            return None
        has_kernel = keeps_gradient and node.op == BACKWARD and node.inputs[0].dtype == FLOAT32
        if has_kernel and all(0 not in x.shape for x in node.inputs):
            return None
        f, inputs = Operators(functools.partial(_added, b)), list[Any](node.inputs)
        return FORMULAS[node.op](f, inputs, node.attributes_as(Causality).is_causal)

    is_present = any(node.op in FORMULAS for node in function.nodes)
    return rewritten(function, expand) if is_present else function


def _added(b: Builder, op: str, inputs: Sequence[Any], attributes: Attributes) -> Value:
    values = [x if isinstance(x, Value) else constant(x) for x in inputs]
    return b.add(op, *values, attributes=attributes)
