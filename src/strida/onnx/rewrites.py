"""Chains of nodes that are better computed as one. What is then unused never runs."""

from strida.onnx.description import OnnxNode


def rewritten(nodes: list[OnnxNode]) -> list[OnnxNode]:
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
