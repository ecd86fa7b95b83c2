"""Takes the steps that prepare attention's operands into its kernel, so that they store nothing.

Exporters scale the keys before the product, copy each head of keys and values
for the heads that share it, and build a mask of every query against every key.
"""

from typing import NamedTuple

from strida.compiler.fusion.fusible import is_fusible
from strida.compiler.ir import Builder, Node, Value, number
from strida.compiler.passes.patterns import Dataflow
from strida.core.dims import agree, is_surely_same
from strida.core.dtypes import FLOAT32
from strida.core.spec import Shape
from strida.ops import traits
from strida.ops.attributes import Permutation
from strida.ops.computation import Computation, Term
from strida.ops.views import permutation

SMALLEST_SCALE = 2.0**-6  # A smaller one could make the queries subnormal.
MOST_MASK_STEPS = 8
MASK_STEPS = frozenset([
    "add", "astype", "bitwise_and", "bitwise_invert", "bitwise_or", "logical_and", "logical_not",
    "logical_or", "multiply", "subtract", "where",
])  # fmt: skip


class Operands(NamedTuple):
    q: Value
    k: Value
    v: Value
    others: list[Value]
    scoring: Computation


def without_preparation(b: Builder, flow: Dataflow, operands: Operands, stack: Shape) -> Operands:
    """The same attention. Its stack may have the axis of heads split in two."""
    q, k = _with_scale_on_queries(b, flow, operands.q, operands.k)
    others, scoring = _with_mask_steps(flow, operands)
    return _ungrouped(b, flow, Operands(q, k, operands.v, others, scoring), stack)


def _with_scale_on_queries(b: Builder, flow: Dataflow, q: Value, k: Value) -> tuple[Value, Value]:
    """The keys may be a whole cache. The scale stays before the product, which could overflow."""
    node = flow.producers.get(k)
    for source, scale in (node.inputs, node.inputs[::-1]) if node and node.op == "multiply" else ():
        if scale.data is None or scale.spec.size != 1 or not is_surely_same(source.shape, k.shape):
            continue
        if SMALLEST_SCALE <= abs(factor := scale.data.item()) <= 1:
            return b.add("multiply", q, number(factor, q.dtype)), source
    return q, k


def _is_vector(x: Value) -> bool:
    """Whether it is the same for all queries, or for all keys."""
    return len(x.shape) < 2 or any(is_surely_same(n, 1) for n in x.shape[-2:])


def _mask_steps(flow: Dataflow, x: Value) -> list[Node]:
    """The few cheap steps that make a matrix from vectors, in order. Any other value has none."""
    steps: dict[Value, Node] = {}

    def is_from_vectors(value: Value, depth: int) -> bool:
        if _is_vector(value) or value in steps:
            return True
        node = flow.producers.get(value)
        if node is None or depth == MOST_MASK_STEPS or not is_fusible(node):
            return False
        is_cheap = (
            node.op in MASK_STEPS or node.op in traits.COMPARISON or node.op == "broadcast_to"
        )
        if not is_cheap or not all(is_from_vectors(each, depth + 1) for each in node.inputs):
            return False
        steps[value] = node
        return True

    return [*steps.values()] if is_from_vectors(x, 0) and len(steps) <= MOST_MASK_STEPS else []


def _with_mask_steps(flow: Dataflow, operands: Operands) -> tuple[list[Value], Computation]:
    """The further inputs and the scoring, which first builds the masks."""
    steps = {node.outputs[0]: node for x in operands.others for node in _mask_steps(flow, x)}
    read = [*(x for node in steps.values() for x in node.inputs), *operands.others]
    others = [x for x in dict.fromkeys(read) if x not in steps]
    numbers = {x: n for n, x in enumerate(others, 1)}
    terms: list[Term] = []

    def added(term: Term) -> int:
        terms.append(term)
        return len(others) + len(terms)

    for y, node in steps.items():
        inputs = tuple([numbers[x] for x in node.inputs])
        numbers[y] = (
            inputs[0] if node.op == "broadcast_to" else added(Term(node.op, inputs, y.dtype))
        )
    moved = [0, *(numbers[x] for x in operands.others)]
    for term in operands.scoring.terms:
        moved.append(added(term._replace(operands=tuple([moved[n] for n in term.operands]))))
    types = (FLOAT32, *(x.dtype for x in others))
    return others, Computation(types, tuple(terms), (moved[operands.scoring.outputs[0]],))


def _swapped_axes(ndim: int) -> tuple[int, ...]:
    return (*range(ndim - 2), ndim - 1, ndim - 2)


def _before_repeating(b: Builder, flow: Dataflow, x: Value, stack: Shape) -> Value | None:
    """x with an axis of heads and one for their repeats, if it is a copy of such a broadcast."""
    node, ndim = flow.producers.get(x), len(x.shape)
    if node and node.op == "permute_dims":
        is_swap = permutation(node.attributes_as(Permutation).axes, ndim) == _swapped_axes(ndim)
        source = _before_repeating(b, flow, node.inputs[0], stack) if is_swap else None
        swap = Permutation(_swapped_axes(ndim + 1))
        return None if source is None else b.add("permute_dims", source, attributes=swap)
    if not node or node.op != "reshape" or not stack:
        return None
    (source,) = node.inputs
    if (repeat := flow.producers.get(source)) is None or repeat.op != "broadcast_to":
        return None
    if len(source.shape) != ndim + 1 or ndim != len(stack) + 2:
        return None
    *batch, heads, repeats, rows, columns = source.shape
    is_joined = agree(x.shape, (*batch, heads * repeats, rows, columns))
    return source if is_joined and agree(x.shape[:-2], stack) else None


def _ungrouped(b: Builder, flow: Dataflow, operands: Operands, stack: Shape) -> Operands:
    k, v = (_before_repeating(b, flow, x, stack) for x in (operands.k, operands.v))
    if k is None or v is None or not agree(k.shape[:-2], v.shape[:-2]):
        return operands

    def split(x: Value) -> Value:
        if len(x.shape) < 3:
            return x
        heads = (1, 1) if x.shape[-3] == 1 else k.shape[-4:-2]
        return b.reshape(x, (*x.shape[:-3], *heads, *x.shape[-2:]))

    return Operands(split(operands.q), k, v, list(map(split, operands.others)), operands.scoring)
