"""Drops the nodes that no output depends on, and the parts of a scan that none does."""

from collections.abc import Iterable, Sequence

from strida.compiler.control import Scan
from strida.compiler.ir import Function, Node, Value


def remove_dead_code(function: Function) -> Function:
    needed, kept = set(function.outputs), []
    for node in reversed(function.nodes):
        if not needed.isdisjoint(node.outputs):
            if type(node.attributes) is Scan:
                node = _pruned(node, node.attributes, needed)
            needed.update(node.inputs)
            kept.append(node)
    return Function(function.inputs, kept[::-1], function.outputs)


def values_behind(outputs: Iterable[Value], nodes: Sequence[Node]) -> set[Value]:
    """The outputs, and every value that they are computed from."""
    found = set(outputs)
    for node in reversed(nodes):
        if not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def live_results(body: Function, carried: int, wanted: set[int]) -> list[int]:
    """The positions of a loop body's wanted results, and of the carried ones that they need."""
    while True:
        read = values_behind((body.outputs[n] for n in wanted), body.nodes)
        more = {n for n in range(carried) if body.inputs[n] in read}
        if more <= wanted:
            return sorted(wanted)
        wanted = wanted | more


def _pruned(node: Node, scan: Scan, needed: set[Value]) -> Node:
    """A scan without the results that nothing reads, and the inputs that only those need."""
    body, length, carried, scanned = scan
    live = live_results(body, carried, {n for n, y in enumerate(node.outputs) if y in needed})
    body = remove_dead_code(Function(body.inputs, body.nodes, [body.outputs[n] for n in live]))
    read = values_behind(body.outputs, body.nodes)
    kept = [n for n, x in enumerate(body.inputs) if (n in live if n < carried else x in read)]
    if (len(kept), len(live)) == (len(node.inputs), len(node.outputs)):
        return node
    scan = Scan(
        Function([body.inputs[n] for n in kept], body.nodes, body.outputs),
        length,
        sum(n < carried for n in kept),
        sum(carried <= n < carried + scanned for n in kept),
    )
    inputs, outputs = [node.inputs[n] for n in kept], [node.outputs[n] for n in live]
    return Node(node.op, tuple(inputs), scan, tuple(outputs))
