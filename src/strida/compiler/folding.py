"""Works out a node whose inputs are all constants."""

import numpy as np

from strida import ops
from strida.compiler.ir import Node, Value, constant
from strida.compiler.recipes import Folded, is_transparent, note_read
from strida.core.cache import Cache
from strida.core.dims import has_dims
from strida.core.errors import blame
from strida.core.spec import stored_part
from strida.ops import traits
from strida.ops.failures import run_reference
from strida.ops.registry import ArrayOperator

# A result that is much larger than its inputs is cheaper to make again than to load.
MOST_GROWTH = 4
SMALL = 1024
FOLDED, MOST_REMEMBERED = "folded", 64  # What is kept in `Value.derived`, for each constant.


def fold(node: Node) -> list[Value] | None:
    """Its results as constants, or None if it must run in the program."""
    for value in node.inputs:
        if value.data is None:
            return None
    if has_dims(node.attributes):
        return None
    largest = max(node.inputs, key=lambda value: value.spec.size, default=None)
    if largest is None or largest.spec.size <= SMALL:
        return _folded(node)
    if node.op == "gather":  # As quick as reading its result, which each shape would have to keep.
        return None
    # Weights are rearranged in the same way for every shape of the inputs.
    others = [None if value is largest else value for value in node.inputs]
    known: Cache[tuple[object, ...], list[Value] | None] = largest.derived.setdefault(
        FOLDED, Cache(MOST_REMEMBERED)
    )
    key = (node.op, repr(node.attributes), *others)
    results = known.get_or_make(key, lambda: _with_recipes(node, _folded(node)))
    if any(is_transparent(result.source.data) for result in results or ()):
        for value in node.inputs:  # Passes may look at such a result.
            note_read(value.source.data)
    return results


def _with_recipes(node: Node, results: list[Value] | None) -> list[Value] | None:
    sources = tuple([value.source for value in node.inputs])
    for position, result in enumerate(results or ()):
        result.recipe = Folded(node.op, node.attributes, sources, position)
    return results


def _folded(node: Node) -> list[Value] | None:
    arrays = [value.data for value in node.inputs if value.data is not None]
    operator = ops.get(node.op)
    if not arrays or not isinstance(operator, ArrayOperator) or not operator.in_numpy:
        return None
    if node.op in traits.ELEMENTWISE or node.op == "astype":
        arrays = list(map(stored_part, arrays))
        size = np.broadcast(*arrays).size
    else:
        size = 0 if node.op in traits.VIEW else sum(value.spec.size for value in node.outputs)
    if size > max(SMALL, MOST_GROWTH * sum(stored_part(array).size for array in arrays)):
        return None
    with blame(node.op):
        results = run_reference(node.op, arrays, node.attributes)
    return [
        constant(result if result.shape == value.shape else np.broadcast_to(result, value.shape))
        for result, value in zip(results, node.outputs, strict=True)
    ]
