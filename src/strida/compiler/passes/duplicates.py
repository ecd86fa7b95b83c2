"""Computes each distinct node once."""

from collections.abc import Hashable

from strida.compiler.ir import Builder, Function, Node, Value, rewritten


def merge_duplicates(function: Function) -> Function:
    seen: dict[tuple[object, ...], tuple[Value, ...]] = {}

    def merge(builder: Builder, node: Node) -> tuple[Value, ...] | None:
        # A repr, because slices cannot be hashed, and because 1 equals 1.0 and 0.0 equals -0.0.
        key = (node.op, node.attributes and repr(node.attributes), *map(_identity, node.inputs))
        first = seen.setdefault(key, node.outputs)
        return None if first is node.outputs else first

    return rewritten(function, merge)


def _identity(value: Value) -> Hashable:
    return value if value.data is None or value.shape else (value.dtype, value.data.tobytes())
