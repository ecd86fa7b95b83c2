"""Chains of nodes that are better computed as one. What is then unused never runs."""

from collections.abc import Mapping

from strida.core.dtypes import BOOL, Array
from strida.core.onnx_types import code_of
from strida.onnx.description import OnnxNode

# A norm is a root of one of these. Clip, Max and Relu keep a rounded sum from being negative.
MAGNITUDES = frozenset([
    "Abs", "Clip", "Max", "Pow", "ReduceL1", "ReduceL2", "ReduceSumSquare", "Relu",
])  # fmt: skip
# These sum, scale or rearrange the magnitudes in their first input.
KEEPING_MAGNITUDES = frozenset([
    "AveragePool", "Cast", "CastLike", "Div", "Flatten", "GlobalAveragePool", "Identity",
    "ReduceMean", "ReduceSum", "Reshape", "Squeeze", "Transpose", "Unsqueeze",
])  # fmt: skip


def rewritten(nodes: list[OnnxNode], constants: Mapping[str, Array]) -> list[OnnxNode]:
    """The nodes, which are in order, with stable logarithms and roots."""
    return _with_guarded_roots(_with_stable_logarithms(nodes), constants)


def _with_stable_logarithms(nodes: list[OnnxNode]) -> list[OnnxNode]:
    producers = {name: node for node in nodes for name in node.outputs if name}

    def producer(node: OnnxNode | None, op: str) -> OnnxNode | None:
        found = producers.get(node.inputs[0]) if node and node.inputs else None
        return found if found and found.op == op else None

    def logarithm(log: OnnxNode) -> list[OnnxNode]:
        """Step by step these overflow or underflow, and lose the digits of a result near zero."""
        if (total := producer(log, "ReduceSum")) and (powers := producer(total, "Exp")):
            inputs = (*powers.inputs, *total.inputs[1:])
            return [log._replace(op="ReduceLogSumExp", inputs=inputs, attributes=total.attributes)]
        if softmax := producer(log, "Softmax"):
            return [softmax._replace(op="LogSoftmax", outputs=log.outputs, name=log.name)]
        if (sigmoid := producer(log, "Sigmoid")) and log.outputs:  # PyTorch's `logsigmoid`.
            negated, softened = (f"{log.outputs[0]}: {step}" for step in ("Neg", "Softplus"))
            return [
                log._replace(op="Neg", inputs=sigmoid.inputs, outputs=(negated,)),
                log._replace(op="Softplus", inputs=(negated,), outputs=(softened,)),
                log._replace(op="Neg", inputs=(softened,)),
            ]
        return [log]

    return [new for node in nodes for new in (logarithm(node) if node.op == "Log" else [node])]


def _with_guarded_roots(nodes: list[OnnxNode], constants: Mapping[str, Array]) -> list[OnnxNode]:
    """Give the root of a sum of powers a norm's gradient, which at zero is zero and not NaN."""
    magnitudes: set[str] = set()
    result = []
    for node in nodes:
        is_norm = _may_be_root(node, constants) and node.inputs[0] in magnitudes
        result += _guarded(node) if is_norm else [node]
        if _gives_magnitudes(node, magnitudes):
            magnitudes.update(node.outputs)
    return result


def _may_be_root(node: OnnxNode, constants: Mapping[str, Array]) -> bool:
    if not node.inputs or not node.outputs:
        return False
    if node.op != "Pow" or len(node.inputs) != 2:
        return node.op == "Sqrt"
    exponent = constants.get(node.inputs[1])
    return exponent is None or bool(((exponent > 0) & (exponent < 1)).any())


def _gives_magnitudes(node: OnnxNode, magnitudes: set[str]) -> bool:
    if node.op == "Mul":
        return len(set(node.inputs)) == 1 or not magnitudes.isdisjoint(node.inputs)
    if node.op in ("Add", "Sum"):
        return magnitudes.issuperset(node.inputs)
    if node.op in KEEPING_MAGNITUDES:
        return not magnitudes.isdisjoint(node.inputs[:1])
    return node.op in MAGNITUDES


def _guarded(root: OnnxNode) -> list[OnnxNode]:
    """Where the total is zero its sign stands in, which is the same number without a gradient."""
    total, *exponent = root.inputs
    is_nonzero, sign, guarded = (f"{root.outputs[0]}: {op}" for op in ("Cast", "Sign", "Where"))
    step = root._replace(inputs=(total,), attributes={})
    return [
        step._replace(op="Cast", outputs=(is_nonzero,), attributes={"to": code_of(BOOL)}),
        step._replace(op="Sign", outputs=(sign,)),
        step._replace(op="Where", inputs=(is_nonzero, total, sign), outputs=(guarded,)),
        root._replace(inputs=(guarded, *exponent)),
    ]
