"""Joins chains of views, and drops those that change nothing. Fusion cannot see through a view."""

from strida.compiler.ir import Builder, Function, Node, Value, rewritten
from strida.core.dims import agree
from strida.ops.attributes import Permutation
from strida.ops.views import permutation


def simplify_views(function: Function) -> Function:
    return rewritten(function, _simplify)


def _simplify(builder: Builder, node: Node) -> list[Value] | None:
    if node.op not in ("reshape", "broadcast_to", "permute_dims"):
        return None
    (x,), (result,) = node.inputs, node.outputs
    before = builder.producers.get(x)
    is_chain = before is not None and before.op == node.op
    source = before.inputs[0] if before and is_chain else x
    if node.op != "permute_dims":
        make = builder.reshape if node.op == "reshape" else builder.broadcast
        return [make(source, result.shape)] if is_chain or agree(x.shape, result.shape) else None
    axes = permutation(node.attributes_as(Permutation).axes, len(x.shape))
    if before and is_chain:
        earlier = permutation(before.attributes_as(Permutation).axes, len(x.shape))
        axes = tuple(earlier[axis] for axis in axes)
    if axes == tuple(range(len(axes))):
        return [source]
    return [builder.add("permute_dims", source, attributes=Permutation(axes))] if is_chain else None
