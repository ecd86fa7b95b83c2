"""Drops the nodes that no output depends on."""

from strida.compiler.ir import Function


def remove_dead_code(function: Function) -> Function:
    needed, kept = set(function.outputs), []
    for node in reversed(function.nodes):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            kept.append(node)
    return Function(function.inputs, kept[::-1], function.outputs)
