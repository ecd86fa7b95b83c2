"""Joins a product, a softmax along its rows and a second product into one node.

Its inputs are the queries, the keys, the values, and what else the scores are computed from. Its
attribute is the expression that comes before the softmax, whose first input is the product.
"""

from collections import Counter
from collections.abc import Sequence

from strida.compiler.ir import Node, Value
from strida.core.dtypes import FLOAT32
from strida.ops import traits
from strida.ops.computation import Computation, LoopFusion, Term

SOFTMAX_TERMS = 6


def joined_attention(nodes: list[Node], outputs: Sequence[Value]) -> list[Node]:
    producers = {value: node for node in nodes for value in node.outputs}
    uses = Counter([*outputs, *(value for node in nodes for value in node.inputs)])

    def sole_source(value: Value, op: str) -> Node | None:
        producer = producers.get(value)
        is_sole = producer and producer.op == op and len(producer.outputs) == uses[value] == 1
        return producer if is_sole and value.dtype == FLOAT32 else None

    replaced: dict[int, Node | None] = {}
    for blend in (node for node in nodes if node.op == "matmul"):
        softmax = sole_source(blend.inputs[0], "loop_fusion")
        if softmax is None or softmax.outputs[0].shape[:-1] != blend.outputs[0].shape[:-1]:
            continue
        for place, scores in enumerate(softmax.inputs):
            product = sole_source(scores, "matmul")
            is_free = (
                product and id(product) not in replaced and scores.shape == softmax.outputs[0].shape
            )
            if product and is_free and (scoring := _before_softmax(softmax, place)):
                others = softmax.inputs[:place] + softmax.inputs[place + 1 :]
                inputs, parts = (
                    (*product.inputs, blend.inputs[1], *others),
                    (product, softmax, blend),
                )
                replaced |= {id(product): None, id(softmax): None}
                replaced[id(blend)] = Node("attention", inputs, scoring, blend.outputs, parts)
                break
    return [node for node in (replaced.get(id(each), each) for each in nodes) if node]


def _before_softmax(loop: Node, first_input: int) -> Computation | None:
    """None unless the loop is a map and then `sd.nn`'s softmax along the last axis."""
    whole, shape, axes = loop.attributes_as(LoopFusion)
    if axes != (len(shape) - 1,) or whole.counters or len(whole.terms) < SOFTMAX_TERMS:
        return None
    inputs = (loop.inputs[first_input], *loop.inputs[:first_input], *loop.inputs[first_input + 1 :])
    whole = whole.with_input_first(first_input)
    before, ending = whole.terms[:-SOFTMAX_TERMS], whole.terms[-SOFTMAX_TERMS:]
    top, scores, one = len(inputs) + len(before), ending[0].operands[0], ending[4].operands[0]
    expected = (
        Term("max", (scores,), FLOAT32, True),
        Term("subtract", (scores, top), FLOAT32),
        Term("exp", (top + 1,), FLOAT32),
        Term("sum", (top + 2,), FLOAT32, True),
        Term("divide", (one, top + 3), FLOAT32, True),
        Term("multiply", (top + 2, top + 4), FLOAT32),
    )
    if (
        ending != expected
        or whole.outputs != (top + 5,)
        or any(t.op in traits.REDUCTION for t in before)
    ):
        return None
    is_one = one < len(inputs) and not inputs[one].shape and inputs[one].data == 1
    return Computation(whole.inputs, before, (scores,)) if is_one else None
