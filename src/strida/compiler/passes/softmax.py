"""Finds a softmax that is written out, and makes it the operator.

It expects primitives, with views joined and duplicates merged. A form is left alone if one of its
intermediate values is used elsewhere, since that would then be computed twice.
"""

import math

from strida.compiler.ir import Builder, Function, Node, Value
from strida.compiler.passes.patterns import (
    Call,
    Dataflow,
    OneOf,
    Pattern,
    Wildcard,
    enclosed_nodes,
    ending_in,
    matches,
    with_replacements,
)
from strida.core.dtypes import FLOAT32, FLOAT64
from strida.ops import traits
from strida.ops.attributes import SoftmaxAxes, reduced_axes
from strida.ops.reductions import axes_to_reduce

X, V = Wildcard(), Wildcard()
MAXIMUM = Call("max", X)
LARGEST = OneOf(MAXIMUM, Call("maximum", MAXIMUM, -math.inf))  # JAX exports the second.
SHIFTED = Call("subtract", X, LARGEST)
POWERS, RAW_POWERS = Call("exp", SHIFTED), Call("exp", X)


def _divided(numerator: Pattern, powers: Pattern) -> tuple[Call, ...]:
    total = Call("sum", powers)
    reciprocal = OneOf(Call("divide", 1, total), Call("reciprocal", total))
    return Call("divide", numerator, total), Call("multiply", numerator, reciprocal)


def _log_of_powers(shifted: Pattern) -> Pattern:
    """log(sum(exp(shifted))), plainly or with log1p, which keeps tiny terms."""
    powers, ones = Call("exp", shifted), Call("astype", Call("equal", shifted, 0))
    rest = Call("sum", Call("subtract", powers, ones))
    return OneOf(
        Call("log", Call("sum", powers)),
        Call("log1p", Call("add", rest, Call("subtract", Call("sum", ones), 1))),
    )


def _onnx_logsumexp() -> Pattern:
    is_finite = Call("isfinite", MAXIMUM)
    logarithm = _log_of_powers(Call("where", is_finite, SHIFTED, 0))
    return Call("where", is_finite, Call("add", logarithm, MAXIMUM), MAXIMUM)


LOG_SOFTMAX = OneOf(
    Call("log_softmax", X),
    Call("subtract", SHIFTED, _log_of_powers(SHIFTED)),
    Call("subtract", X, Call("add", LARGEST, _log_of_powers(SHIFTED))),
)
RAW_LOGSUMEXP = OneOf(Call("log", Call("sum", RAW_POWERS)), _onnx_logsumexp())

FORMS = (*_divided(POWERS, POWERS), Call("exp", LOG_SOFTMAX))
# The operator can be worse than these. Beside +inf they give zeros where it gives NaN, and without
# a subtraction a tiny weight has more right digits. Neither shows in a weighted sum of the row,
# which one NaN spoils anyway, so they are rewritten only where a matmul takes that sum.
FORMS_BEFORE_MATMUL = (
    *_divided(RAW_POWERS, RAW_POWERS),
    Call("exp", Call("subtract", X, RAW_LOGSUMEXP)),
)
# softmax(x) @ v, with the division put off until after the matmul.
FORMS_AROUND_MATMUL = (
    *_divided(Call("matmul", POWERS, V), POWERS),
    *_divided(Call("matmul", RAW_POWERS, V), RAW_POWERS),
)


def find_softmax(function: Function) -> Function:
    if not any(node.op == "exp" for node in function.nodes):
        return function
    flow = Dataflow(function)
    replacements: dict[Value, list[Node]] = {}
    for node in function.nodes:
        for form in (*FORMS, *FORMS_BEFORE_MATMUL, *FORMS_AROUND_MATMUL):
            found = _rewrite(flow, form, node) if form.op == node.op else None
            if found and replacements.keys().isdisjoint(found):
                replacements |= found
    return with_replacements(function, replacements)


def _rewrite(flow: Dataflow, form: Call, root: Node) -> dict[Value, list[Node]] | None:
    """The replacements for a root and for the nodes inside it, if it is a softmax of this form."""
    (result,) = root.outputs
    if result.dtype not in (FLOAT32, FLOAT64):  # The half types round each step.
        return None
    if (bound := next(matches(flow, form, result, {}), None)) is None:
        return None
    x, v = bound[X], bound.get(V)
    inside = enclosed_nodes(flow, result, [x] if v is None else [x, v])
    if inside is None or (axes := _common_axes(x, inside)) is None:
        return None
    if form not in FORMS and axes != (len(x.shape) - 1,):
        return None
    if form in FORMS_BEFORE_MATMUL and not _only_weights_matmuls(flow, result):
        return None
    builder = Builder()
    made = builder.add("softmax", x, attributes=SoftmaxAxes(axes))
    made = made if v is None else builder.add("matmul", made, v)
    if made.spec != result.spec:
        return None
    return {node.outputs[0]: [] for node in inside} | {result: ending_in(result, builder)}


def long_axes(node: Node) -> tuple[int, ...]:
    """The axes that a reduction or a softmax runs over, apart from those of extent 1."""
    shape = node.inputs[0].shape
    if node.op in traits.SOFTMAX:
        axes = axes_to_reduce(node.attributes_as(SoftmaxAxes).axis, len(shape))
    else:
        axes = reduced_axes(node.attributes)
    return tuple(sorted(axis for axis in axes if shape[axis] != 1))


def _common_axes(x: Value, nodes: list[Node]) -> tuple[int, ...] | None:
    """The axes of x that every reduction runs over, if they agree."""
    reductions = [node for node in nodes if node.op in ("max", "sum", "log_softmax")]
    if any(node.inputs[0].shape != x.shape for node in reductions):
        return None
    found = set(map(long_axes, reductions))
    return found.pop() if len(found) == 1 else None


def _only_weights_matmuls(flow: Dataflow, value: Value) -> bool:
    readers = [reader and flow.producers[reader] for reader in flow.readers(value)]
    return all(node and node.op == "matmul" and node.inputs[1] is not value for node in readers)
