"""Drops a reduction's axes only after the arithmetic on its result.

The reshape in `sqrt(reshape(sum(x)))` would keep the root out of the sum's loop, so this becomes
`reshape(sqrt(sum(x)))`.
"""

from strida.compiler.ir import Builder, Function, Node, Value, rewritten
from strida.core.shapes import are_equal
from strida.ops import traits


def keep_reduced_axes(function: Function) -> Function:
    reduced: set[Value] = set()  # Results of reductions, and of arithmetic in their shapes.

    def delay(builder: Builder, node: Node) -> list[Value] | None:
        result = node.outputs[0]
        if (
            node.op not in traits.REDUCTION
            and node.op not in traits.ELEMENTWISE
            and node.op != "astype"
        ):
            return None
        if node.op in traits.REDUCTION or any(
            x in reduced and are_equal(x.shape, result.shape) for x in node.inputs
        ):
            reduced.add(result)
            return None
        sources = {x: y for x in node.inputs if (y := _before_reshape(builder, x)) in reduced}
        if not sources:  # Comparing the shapes would record guards for nothing.
            return None
        is_plain = all(are_equal(x.shape, result.shape) or not x.shape for x in node.inputs)
        shape = next(
            (y.shape for x, y in sources.items() if are_equal(x.shape, result.shape)), None
        )
        if shape is None or not is_plain:
            return None
        inputs = [
            builder.reshape(sources.get(x, x), shape)
            if x.shape or sources.get(x, x).shape == shape
            else x
            for x in node.inputs
        ]
        reduced.add(made := builder.add(node.op, *inputs, attributes=node.attributes))
        return [builder.reshape(made, result.shape)]

    return rewritten(function, delay)


def _before_reshape(builder: Builder, value: Value) -> Value:
    producer = builder.producers.get(value)
    return producer.inputs[0] if producer and producer.op == "reshape" else value
