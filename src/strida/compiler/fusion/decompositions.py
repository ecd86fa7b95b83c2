"""Softmax and attention as primitives.

A softmax has no kernel of its own: its primitives join the elementwise steps around it in one
loop. Attention has one, and its primitives run where a device declines it.
"""

import math

from strida.compiler.ir import Builder, Function, Node, Value, number, rewritten
from strida.compiler.passes.dead_code import remove_dead_code
from strida.compiler.passes.duplicates import merge_duplicates
from strida.compiler.passes.patterns import ending_in
from strida.compiler.passes.primitives.reductions import reduce
from strida.core import dtypes
from strida.ops import traits
from strida.ops.attention import Attention, attributes_of
from strida.ops.attributes import Axes, SoftmaxAxes


def expand_softmax(function: Function) -> Function:
    """Expands `log_softmax` too."""
    operands = [node.inputs[0] for node in function.nodes if node.op in traits.SOFTMAX]
    if not operands:
        return function
    function = rewritten(function, _Expansion().expand)
    if len(set(operands)) < len(operands):  # As in an entropy. They can share their exponentials.
        function = merge_duplicates(function)
    return remove_dead_code(function)  # One of two results may be unused.


class _Expansion:
    def __init__(self) -> None:
        # For each log_softmax, the exponentials and their sum. Its gradient takes `exp` of the
        # result, and their quotient is cheaper.
        self._quotients: dict[Value, tuple[Value, Value]] = {}

    def expand(self, b: Builder, node: Node) -> list[Value] | None:
        if node.op == "exp" and node.inputs[0] in self._quotients:
            return [_divided(b, *self._quotients[node.inputs[0]])]
        if node.op not in traits.SOFTMAX:
            return None
        (axis, return_masked), dtype = node.attributes_as(SoftmaxAxes), node.outputs[0].dtype
        x = b.cast(node.inputs[0], dtypes.accumulator(dtype))
        largest = reduce(b, "max", x, axis, -math.inf)
        masked = [b.add("equal", largest, number(-math.inf, x.dtype))] if return_masked else []
        finish = _softmax if node.op == "softmax" else self._log_softmax
        return [b.cast(finish(b, b.add("subtract", x, largest), axis), dtype), *masked]

    def _log_softmax(self, b: Builder, shifted: Value, axis: Axes) -> Value:
        """The maximum's exponential is 1, which would swallow tiny terms, so log1p adds it."""
        dtype, one = shifted.dtype, number(1, shifted.dtype)
        ones = b.cast(b.add("equal", shifted, number(0, dtype)), dtype)
        powers = b.add("exp", shifted)
        smaller = reduce(b, "sum", b.add("subtract", powers, ones), axis)
        rest = b.add("add", smaller, b.add("subtract", reduce(b, "sum", ones, axis), one))
        y = b.add("subtract", shifted, b.add("log1p", rest))
        self._quotients[y] = powers, b.add("add", rest, one)
        return y


def _softmax(b: Builder, shifted: Value, axis: Axes) -> Value:
    powers = b.add("exp", shifted)
    return _divided(b, powers, reduce(b, "sum", powers, axis))


def _divided(b: Builder, powers: Value, total: Value) -> Value:
    """One division for each row, and not for each element."""
    return b.add("multiply", powers, b.add("divide", number(1, total.dtype), total))


def attention_parts(node: Node) -> Function:
    """A function with the node's inputs and results."""
    b, (q, k, v, *others) = Builder(), node.inputs
    attention = node.attributes_as(Attention)
    values = [b.add("matmul", q, k), *others]
    for term in attention.scoring.terms:
        operands = [values[number] for number in term.operands]
        values.append(b.add(term.op, *operands, attributes=attributes_of(term)))
    scores = values[attention.scoring.outputs[0]]
    weights = _softmax(b, b.add("subtract", scores, reduce(b, "max", scores, -1)), -1)
    if attention.zeroes_nan_rows:
        weights = b.add("where", b.add("isnan", weights), number(0, weights.dtype), weights)
    b.add("matmul", weights, v)
    return Function(node.inputs, ending_in(node.outputs[0], b), node.outputs)
