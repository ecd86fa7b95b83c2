"""Rewrites operators into *primitives*: the few that have kernels, in one form each.

After it, the operands of an elementwise node have the types that it computes in, a reduction keeps
its axes at extent 1, and axes are tuples of numbers that are not negative. Softmax stays whole,
for fusion to expand.
"""

from strida.compiler.ir import Builder, Function, Node, Value, rewritten
from strida.compiler.passes.primitives import arranging, products, reductions
from strida.compiler.passes.primitives.building import filled
from strida.compiler.passes.primitives.elementwise import expand_elementwise
from strida.ops import traits

RULES = arranging.RULES | products.RULES | reductions.RULES


def expand_to_primitives(function: Function) -> Function:
    return rewritten(function, _expand)


def _expand(b: Builder, node: Node) -> list[Value] | None:
    for value in (*node.inputs, *node.outputs):
        if value.dtype.kind == "c":  # No kernel takes these, so NumPy gets the node as it is.
            return None
    if node.op in traits.ELEMENTWISE:
        return expand_elementwise(b, node)
    if node.op not in RULES:
        return None
    result = node.outputs[0].spec
    if not result.size:
        return [filled(b, 0, result)]
    made = RULES[node.op](b, result, node.attributes, *node.inputs)
    return None if made is None else [b.reshape(b.cast(made, result.dtype), result.shape)]
