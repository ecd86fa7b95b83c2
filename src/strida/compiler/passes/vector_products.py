"""Turns a matmul with a vector into a reduction, or leaves it for a GEMV kernel."""

from collections.abc import Callable

from strida.compiler.ir import Builder, Function, Node, Value, rewritten
from strida.compiler.passes.dead_code import remove_dead_code
from strida.compiler.passes.primitives.reductions import dot
from strida.compiler.passes.views import simplify_views
from strida.core import dtypes
from strida.core.spec import Shape
from strida.ops.attributes import Permutation

FEWEST_GEMV_COLUMNS, MOST_GEMV_ROWS_PER_COLUMN = 8, 64
# A larger matrix comes from memory either way, so a packed copy would cost much and gain little.
LARGEST_PACKED_BYTES = 32 * 2**20


def reduce_vector_products(function: Function) -> Function:
    """A product with a vector reads each element once, so it is a reduction."""
    return _rewritten_but_queries(function, _vector_product)


def use_gemv_for_constants(function: Function) -> Function:
    """As `reduce_vector_products`, for a device whose GEMV is faster on a packed constant."""
    return _rewritten_but_queries(function, _gemv)


def _rewritten_but_queries(
    function: Function, rule: Callable[[Builder, Node], list[Value] | None]
) -> Function:
    """Near a softmax, a row times a stack of matrices waits for fusion, as it may be attention."""
    if not any(node.op == "softmax" for node in function.nodes):
        return rewritten(function, rule)
    return rewritten(function, lambda b, node: None if _has_one_query(node) else rule(b, node))


def reduce_unfused_queries(function: Function) -> Function:
    """For the products that waited, and turned out to be no attention."""
    if not any(map(_has_one_query, function.nodes)):
        return function
    function = rewritten(
        function, lambda b, node: _vector_product(b, node) if _has_one_query(node) else None
    )
    return remove_dead_code(simplify_views(function))


def _has_one_query(node: Node) -> bool:
    if node.op != "matmul" or node.outputs[0].dtype != dtypes.FLOAT32:
        return False
    x, y = node.inputs
    return y.data is None and len(y.shape) > 2 and x.shape[-2] == 1 and y.shape[-1] != 1


def _gemv(b: Builder, node: Node) -> list[Value] | None:
    if node.op != "matmul":
        return None
    (x, y), (result,) = node.inputs, node.outputs
    if len(x.shape) <= 4 and _is_worth_packing(y, y.shape):
        return None
    if y.shape[1:] == (1,) and _is_worth_packing(x, x.shape[::-1]):
        row = b.reshape(y, y.shape[::-1])
        weights = b.add("permute_dims", x, attributes=Permutation((1, 0)))
        return [b.reshape(b.add("matmul", row, weights), result.shape)]
    return _vector_product(b, node)


def _is_worth_packing(matrix: Value, shape: Shape) -> bool:
    if matrix.data is None or len(shape) != 2 or dtypes.is_half(matrix.dtype):
        return False
    return matrix.spec.nbytes <= LARGEST_PACKED_BYTES and suits_gemv(shape)


def suits_gemv(shape: Shape) -> bool:
    """A GEMV's lanes and threads lie across the columns, so it needs enough of them."""
    depth, columns = shape
    return columns >= FEWEST_GEMV_COLUMNS and depth <= MOST_GEMV_ROWS_PER_COLUMN * columns


def _vector_product(b: Builder, node: Node) -> list[Value] | None:
    if node.op != "matmul" or node.outputs[0].dtype.kind == "c":
        return None
    (x, y), (result,) = node.inputs, node.outputs
    left, right = x.shape, y.shape
    if right[-1] == 1:
        total = dot(b, x, b.reshape(y, (*right[:-2], 1, right[-2])), -1)
    elif left[-2] == 1 and (len(right) > 2 or x.spec.size == left[-1]):
        total = dot(b, b.reshape(x, (*left[:-2], left[-1], 1)), y, -2)
    else:
        return None
    return [b.reshape(b.cast(total, result.dtype), result.shape)]
