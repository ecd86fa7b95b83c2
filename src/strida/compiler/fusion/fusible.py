"""What one loop can compute."""

import functools
import math
from collections.abc import Iterable

from strida.compiler.ir import Node, Value
from strida.core.dtypes import DType
from strida.core.spec import Shape
from strida.kernel.lib import scalar
from strida.ops import traits

MOST_FUSED_NODES = 48
# A reduction's result is used in the same loop only if its row stays in the cache meanwhile.
LONGEST_REVISITED_ROW = 2**15


@functools.cache
def _has_rule(op: str, types: tuple[DType, ...], result: DType) -> bool:
    if result.kind == "c" or any(dtype.kind == "c" for dtype in types):
        return False
    return op in traits.REDUCTION or (op in traits.FUSIBLE and scalar.has_rule(op, types))


def is_fusible(node: Node) -> bool:
    result = node.outputs[0]
    types = tuple([value.dtype for value in node.inputs])
    return _has_rule(node.op, types, result.dtype) and 0 not in result.shape


def can_revisit(shape: Shape, reduced: Shape, longest_row: int = LONGEST_REVISITED_ROW) -> bool:
    """Whether the reduced axes are the last ones, and span a row that is short enough."""
    first = next(axis for axis, size in enumerate(shape) if size != reduced[axis])
    return math.prod(reduced[first:]) == 1 and math.prod(shape[first:]) <= longest_row


def reductions_behind(nodes: Iterable[Node]) -> dict[Value, Node]:
    """The reduction that each value is the result of, or comes from by steps of its shape."""
    reductions: dict[Value, Node] = {}
    for node in nodes:
        if node.op in traits.REDUCTION:
            reductions[node.outputs[0]] = node
        elif node.op in traits.FUSIBLE:
            for value in node.inputs:
                if value in reductions and value.shape == node.outputs[0].shape:
                    reductions[node.outputs[0]] = reductions[value]
    return reductions
