"""Gives elementwise operators their casts, and turns small powers into multiplications."""

from strida.compiler.ir import Builder, Node, Value
from strida.compiler.passes.primitives.building import widened
from strida.core import dtypes
from strida.ops import elementwise

HIGHEST_MULTIPLIED_POWER = 8


def expand_elementwise(b: Builder, node: Node) -> list[Value] | None:
    if node.op == "where" and node.inputs[1] is node.inputs[2]:  # It was there for the gradient.
        return [b.broadcast(node.inputs[1], node.outputs[0].shape)]
    given = tuple([value.dtype for value in node.inputs])
    types = elementwise.operand_types(node.op, *given)
    if types == given and node.op not in ("pow", "squared_difference"):
        return None
    inputs, result = list(map(b.cast, node.inputs, types)), node.outputs[0]
    if node.op == "squared_difference":
        difference = b.add("subtract", *inputs)
        return [b.add("multiply", difference, difference)]
    exponent = node.inputs[-1].data
    if node.op == "pow" and exponent is not None and not exponent.shape:
        power = _power(b, inputs[0], float(exponent))
        if power is not None:
            return [b.cast(power, result.dtype)]
    return [b.add(node.op, *inputs)]


def _power(b: Builder, x: Value, p: float) -> Value | None:
    is_float = dtypes.is_float(x.dtype)
    if p == 0.5:
        return b.add("sqrt", x)
    if p == -1 and is_float:
        return b.add("reciprocal", x)
    if p not in range(1, HIGHEST_MULTIPLIED_POWER + 1):
        return None
    result = base = widened(b, x)
    for bit in f"{int(p):b}"[1:]:
        result = b.add("multiply", result, result)
        result = b.add("multiply", result, base) if bit == "1" else result
    return result
