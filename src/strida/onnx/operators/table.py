"""The table of operators.

A function takes a node's inputs by position, with None for one that is left out, and its
attributes by name. What moved from an attribute to an input in a later opset is thus one parameter.
A parameter named `opset` gets the node's opset, and one named `outputs` how many it has. Several
results are a tuple.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import TypeAlias, TypeVar

from strida.core.errors import ModelError
from strida.onnx.description import OnnxNode
from strida.onnx.operators.subgraphs import OnnxSubgraph
from strida.onnx.operators.values import OnnxValue

# It gives a node's one result, or a tuple of them.
Implementation: TypeAlias = Callable[..., OnnxValue | tuple[OnnxValue, ...]]
F = TypeVar("F", bound=Implementation)


class OnnxOperator:
    def __init__(self, function: Implementation, attributes_of: Implementation | None) -> None:
        self.function, self._attributes_of = function, attributes_of
        # Each way of calling it that was found to fit: how many inputs, and which attributes.
        self._fitting: set[tuple[int, frozenset[str]]] = set()

    @cached_property
    def signature(self) -> inspect.Signature:
        own = inspect.signature(self.function)
        if self._attributes_of is None:
            return own
        known = (each for each in list(_added.values()) if each.function is self._attributes_of)
        more = next(known, OnnxOperator(self._attributes_of, None)).signature.parameters.values()
        named = [each for each in own.parameters.values() if each.kind != each.VAR_KEYWORD]
        return own.replace(parameters=named + [p for p in more if p.kind == p.KEYWORD_ONLY])

    def _context(self, node: OnnxNode) -> dict[str, int]:
        offered = {"opset": node.opset, "outputs": len(node.outputs)}
        return {name: value for name, value in offered.items() if name in self.signature.parameters}

    def objections(self, node: OnnxNode) -> list[str]:
        """What is missing to run this node. An attribute that is not understood is not ignored."""
        if (call := (len(node.inputs), frozenset(node.attributes))) in self._fitting:
            return []
        if unknown := node.attributes.keys() - self.signature.parameters.keys():
            return [f"{node.op} with the attribute {name}" for name in unknown]
        try:
            self.signature.bind(*node.inputs, **{**self._context(node), **node.attributes})
        except TypeError as error:
            raise ModelError(f"{node} has the wrong inputs or attributes: {error}") from None
        self._fitting.add(call)
        return []

    def evaluate(
        self, node: OnnxNode, inputs: Sequence[OnnxValue], subgraphs: Mapping[str, OnnxSubgraph]
    ) -> dict[str, OnnxValue]:
        made = self.function(*inputs, **{**self._context(node), **node.attributes, **subgraphs})
        results = made if isinstance(made, tuple) else (made,)
        if any(node.outputs[len(results) :]):
            raise ModelError(f"it has {len(node.outputs)} outputs, but gives {len(results)}")
        return {name: y for name, y in zip(node.outputs, results, strict=False) if name}


_added: dict[str, OnnxOperator] = {}


class Table(Mapping[str, OnnxOperator]):
    """The operators by name. `add_rest` is called before a name is said to be missing."""

    def __init__(self, add_rest: Callable[[], None]) -> None:
        self._add_rest = add_rest

    def __getitem__(self, name: str) -> OnnxOperator:
        if name not in _added:
            self._add_rest()
        return _added[name]

    def __iter__(self) -> Iterator[str]:
        self._add_rest()
        return iter(_added)

    def __len__(self) -> int:
        self._add_rest()
        return len(_added)


def operator(*names: str, attributes_of: Implementation | None = None) -> Callable[[F], F]:
    """A function with `**attributes` names another, whose keyword parameters those are."""

    def add(function: F) -> F:
        _added.update(dict.fromkeys(names, OnnxOperator(function, attributes_of)))
        return function

    return add
