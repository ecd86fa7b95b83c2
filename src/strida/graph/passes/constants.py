"""Works out the nodes whose inputs are all constants."""

import numpy as np

from strida import ops
from strida.graph.ir import Builder, Function, Node, Value, constant, rewritten, stored_part
from strida.ops.registry import ArrayOperator

# A result that is larger than its inputs is cheaper to make again than to load, unless it is small.
SMALL = 1024


def fold_constants(function: Function) -> Function:
    return rewritten(function, _fold)


def _fold(builder: Builder, node: Node) -> list[Value] | None:
    arrays = []
    for value in node.inputs:
        if value.data is None:
            return None
        arrays.append(value.data)
    operator = ops.get(node.op)
    if not arrays or not isinstance(operator, ArrayOperator):
        return None
    if operator.is_elementwise or node.op == "astype":
        arrays = list(map(stored_part, arrays))
        size = np.broadcast(*arrays).size
    else:
        size = 0 if operator.is_view else sum(value.spec.size for value in node.outputs)
    if size > max(SMALL, sum(stored_part(array).size for array in arrays)):
        return None
    with np.errstate(all="ignore"):  # As quiet as the kernel would be.
        results = operator.reference(arrays, node.attributes)
    return [
        constant(result if result.shape == value.shape else np.broadcast_to(result, value.shape))
        for result, value in zip(results, node.outputs, strict=True)
    ]
