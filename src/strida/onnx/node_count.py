"""Counts a model's nodes as if its functions were written out, without writing them out."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeAlias

from strida.core.errors import ModelError
from strida.core.limits import MOST_NESTING, MOST_NODES
from strida.onnx.messages import pb

# The opsets by domain and a node give the function that it calls, if any.
FunctionOf: TypeAlias = Callable[[Mapping[str, int], pb.NodeProto], pb.FunctionProto | None]


def domain_of(owner: pb.NodeProto | pb.FunctionProto | pb.OperatorSetIdProto) -> str:
    return "" if owner.domain == "ai.onnx" else owner.domain


def opsets_of(owner: pb.ModelProto | pb.FunctionProto) -> dict[str, int]:
    return {domain_of(entry): entry.version for entry in owner.opset_import}


def check_size(model: pb.ModelProto, function_of: FunctionOf) -> None:
    """Refuse a model that has too many nodes, or nests them too deeply."""
    _Counter(function_of).count(model.graph.node, opsets_of(model), {}, 0)


def _subgraphs(
    attributes: Iterable[pb.AttributeProto], outer: Mapping[str, pb.GraphProto]
) -> dict[str, pb.GraphProto]:
    """By attribute name. An attribute may refer to one that the enclosing function was given."""
    found = {}
    for attribute in attributes:
        if attribute.ref_attr_name in outer:
            found[attribute.name] = outer[attribute.ref_attr_name]
        elif attribute.type == attribute.GRAPH and not attribute.ref_attr_name:
            found[attribute.name] = attribute.g
    return found


def _outline(graph: pb.GraphProto) -> Hashable:
    """Equal for subgraphs with equal nodes. It leaves out initializers, which may be large."""
    return tuple(node.SerializeToString() for node in graph.node)


class _Counter:
    def __init__(self, function_of: FunctionOf) -> None:
        self._function_of = function_of
        self._sizes: dict[Hashable, int] = {}

    def count(
        self,
        nodes: Iterable[pb.NodeProto],
        opsets: Mapping[str, int],
        given: Mapping[str, pb.GraphProto],
        depth: int,
    ) -> int:
        """`given` has the subgraphs that the enclosing function got as attributes."""
        if depth > MOST_NESTING:
            raise ModelError(
                f"a function calls itself, or functions and subgraphs nest over {MOST_NESTING} deep"
            )
        total = 0
        for node in nodes:
            subgraphs = _subgraphs(node.attribute[:], given)
            if (function := self._function_of(opsets, node)) is None:
                total += 1
                for graph in subgraphs.values():
                    total += self._size(graph, _outline(graph), opsets, given, depth)
            else:
                passed = _subgraphs(function.attribute_proto, {}) | subgraphs
                name = node.domain, node.op_type, node.overload
                total += max(1, len(node.output))  # Each result is passed on by an Identity.
                total += self._size(
                    function, name, {**opsets, **opsets_of(function)}, passed, depth
                )
            if total > MOST_NODES:
                raise ModelError(f"it has more than {MOST_NODES} nodes")
        return total

    def _size(
        self,
        body: pb.GraphProto | pb.FunctionProto,
        identity: Hashable,
        opsets: Mapping[str, int],
        given: Mapping[str, pb.GraphProto],
        depth: int,
    ) -> int:
        """A function or a subgraph is counted once, however often it is used in one way."""
        arguments = [(name, _outline(graph)) for name, graph in given.items()]
        if (key := (identity, depth, *opsets.items(), *arguments)) not in self._sizes:
            self._sizes[key] = self.count(body.node, opsets, given, depth + 1)
        return self._sizes[key]
