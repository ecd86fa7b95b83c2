"""Groups nodes that one kernel can compute.

The fusions, in the order in which they run:

    outputs.py          an output that is repeated gets a copy, which a loop can store
    attention.py        matmul, elementwise steps, softmax and matmul become `attention`
    decompositions.py   each softmax that is left becomes primitives
    recomputing.py      a cheap value is repeated for each loop that reads it
    loops.py            elementwise nodes and reductions become `loop_fusion`
    anchors.py          cheap loops become prologues and epilogues of pooling and products
"""

from collections.abc import Container

from strida.compiler.fusion.anchors import fuse_prologues_and_epilogues
from strida.compiler.fusion.attention import fuse_attention
from strida.compiler.fusion.decompositions import attention_parts, expand_softmax
from strida.compiler.fusion.loops import fuse_loops
from strida.compiler.fusion.outputs import copy_repeated_outputs
from strida.compiler.fusion.recomputing import recompute_cheap_values
from strida.compiler.ir import Function, Node, Value
from strida.compiler.passes.vector_products import reduce_unfused_queries


def fuse(function: Function, optimize: bool) -> Function:
    """Without `optimize`, each node that a loop can compute gets a loop of its own."""
    counters = {node.outputs[0] for node in function.nodes if node.op == "positions"}
    if not optimize:
        function = reduce_unfused_queries(function)
        return fuse_loops(expand_softmax(function), counters, most_nodes=1)
    function = copy_repeated_outputs(function)
    function = reduce_unfused_queries(fuse_attention(function))
    function = expand_softmax(function)
    function = recompute_cheap_values(function)
    function = fuse_loops(function, counters)
    return fuse_prologues_and_epilogues(function)


def unfused_attention(node: Node, counters: Container[Value]) -> tuple[Node, ...]:
    """Two matmuls and the loops between them, for a device that declines it."""
    return fuse_loops(attention_parts(node), counters).nodes
