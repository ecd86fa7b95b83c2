"""Chains of nodes that are better computed as one. What is then unused never runs."""

from strida.onnx.description import Node


def rewritten(nodes: list[Node]) -> list[Node]:
    producers = {name: node for node in nodes for name in node.outputs if name}

    def producer(node: Node | None, op: str) -> Node | None:
        found = producers.get(node.inputs[0]) if node and node.inputs else None
        return found if found and found.op == op else None

    def as_log_sum_exp(log: Node) -> Node:
        """Step by step it may overflow, and loses the digits of a probability near one."""
        total = producer(log, "ReduceSum")
        if total is None or (powers := producer(total, "Exp")) is None:
            return log
        inputs = (*powers.inputs, *total.inputs[1:])
        return log._replace(op="ReduceLogSumExp", inputs=inputs, attributes=total.attributes)

    return [as_log_sum_exp(node) if node.op == "Log" else node for node in nodes]
