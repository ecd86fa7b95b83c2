"""Finds 1 + erf(x), the heart of a GELU that is written out, and computes it in fewer steps."""

import math

from strida.compiler.ir import Builder, Function, Node, Value, number, rewritten
from strida.core.dtypes import FLOAT32

ROOT_OF_TWO = math.sqrt(2)


def find_normal_cdfs(function: Function) -> Function:
    return rewritten(function, _replace)


def _number_in(value: Value) -> float | None:
    return float(value.data.item()) if value.data is not None and value.data.size == 1 else None


def _replace(builder: Builder, node: Node) -> list[Value] | None:
    if node.op != "add" or node.outputs[0].dtype != FLOAT32:
        return None
    for first, second in (node.inputs, node.inputs[::-1]):
        erf = builder.producers.get(first)
        if (
            erf
            and erf.op == "erf"
            and _number_in(second) == 1
            and first.shape == node.outputs[0].shape
        ):
            half = builder.add("normal_cdf", _times_root_of_two(builder, erf.inputs[0]))
            return [builder.add("add", half, half)]
    return None


def _times_root_of_two(builder: Builder, z: Value) -> Value:
    if (maker := builder.producers.get(z)) and maker.op in ("divide", "multiply"):
        x, factor = maker.inputs[0], _number_in(maker.inputs[1]) or 0
        wanted = ROOT_OF_TWO if maker.op == "divide" else 1 / ROOT_OF_TWO
        if math.isclose(factor, wanted, rel_tol=1e-7) and x.shape == z.shape:
            return x
    return builder.add("multiply", z, number(ROOT_OF_TWO, FLOAT32))
