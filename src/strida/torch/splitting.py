"""Splits an FX graph into segments for strida, and nodes that PyTorch runs between them.

A view belongs to neither side. Whichever needs it takes it of its base, so segments never return
views, and a view that PyTorch gets shares the memory that it would share eagerly.
"""

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx

from strida.core import shapes
from strida.torch.nodes import (
    dense_order,
    fake_of,
    is_item,
    is_number,
    is_view,
    mutates,
    sources_of_symbols,
    tensors_in,
)
from strida.torch.reporting import note_fallback
from strida.torch.segments import Outline, Segment
from strida.torch.translation import objection_to, symbols_of

aten = torch.ops.aten
# They read only a shape, or make an array without data for a random operator to take its shape.
NO_WORK = (aten.empty.memory_format, aten._assert_tensor_metadata.default)


@dataclass
class _Stage:
    """PyTorch runs some nodes, and then strida runs a segment."""

    left: list[fx.Node] = field(default_factory=list)
    nodes: dict[fx.Node, None] = field(default_factory=dict)  # An ordered set, as is the next.
    inputs: dict[fx.Node, None] = field(default_factory=dict)


class Splitter:
    def __init__(
        self, module: fx.GraphModule, reads_saved: bool = False, frozen: Collection[int] = ()
    ) -> None:
        """`reads_saved` is for a backward graph. `frozen` numbers the inputs that are constant."""
        self._module, self._reads_saved = module, reads_saved
        self._inputs = list(module.graph.find_nodes(op="placeholder", sort=False))
        self._frozen = {self._inputs[number] for number in frozen}
        self._sources = sources_of_symbols(self._inputs)
        self._stages = [_Stage()]
        self._taken: set[fx.Node] = set()  # What strida can compute, views included.
        self._exact: set[fx.Node] = set()  # What PyTorch reads, or the user gets.
        self._graph = fx.Graph()
        self._copies: dict[fx.Node, fx.Node] = {}

    def runnable(self, first_saved: int | None = None) -> Callable[..., Any]:
        """The outputs from `first_saved` on are for the backward pass, and may have any strides."""
        (output,) = self._module.graph.find_nodes(op="output")
        for node in self._module.graph.nodes:
            if node.op in ("call_function", "get_attr"):
                self._place(node)
        results = output.args[0]
        for number, node in enumerate(results):
            is_saved = first_saved is not None and number >= first_saved
            if isinstance(node, fx.Node) and (not is_saved or is_view(node) or is_number(node)):
                self._exact.update(_bases(node))
        self._emit_inputs()
        shared = {*self._exact, *output.all_input_nodes}.union(*(s.inputs for s in self._stages))
        for stage in self._stages:
            for node in stage.left:
                self._copy_of(node)
            self._emit_segment(stage, [n for n in stage.nodes if n in shared and not is_view(n)])
        self._graph.output(fx.node.map_arg(results, self._copy_of))
        return _boxed(fx.GraphModule(self._module, self._graph).forward)

    def _place(self, node: fx.Node) -> None:
        if is_number(node) and not mutates(node) and not _reads_data(node):
            return
        if is_item(node):
            if node.args[0] in self._taken:
                self._take(node)
            elif not is_view(node):
                self._leave(node)
        elif node.op == "get_attr" or node.target in NO_WORK:
            self._leave(node)
        elif (objection := objection_to(node, self._sources)) is None:
            self._take(node)
        else:
            if not is_view(node) and tensors_in(fake_of(node)):
                note_fallback(str(node.target), objection)
            self._leave(node)

    def _take(self, node: fx.Node) -> None:
        self._taken.add(node)
        if not is_view(node):
            self._add_to_segment(node)

    def _add_to_segment(self, node: fx.Node) -> None:
        stage = self._stages[-1]
        for operand in node.all_input_nodes:
            if operand in stage.nodes or is_number(operand):
                continue
            if operand in self._taken and is_view(operand):
                self._add_to_segment(operand)
            else:
                stage.inputs[operand] = None
        stage.nodes[node] = None

    def _leave(self, node: fx.Node) -> None:
        """It runs before the open segment if it can, so that the segment need not end."""
        bases = [base for operand in node.all_input_nodes for base in _bases(operand)]
        self._exact.update(bases)
        if mutates(node) or any(base in self._stages[-1].nodes for base in bases):
            self._stages.append(_Stage())
        self._stages[-1].left.append(node)

    def _emit_inputs(self) -> None:
        """They come in a list that is emptied, so that each is freed after its last use."""
        given = self._graph.placeholder("inputs")
        for number, node in enumerate(self._inputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (given, number))
        self._graph.call_method("clear", (given,))
        for node in self._inputs if self._reads_saved else ():
            fakes = tensors_in(fake_of(node))
            if node in self._exact and fakes and (order := dense_order(fakes[0])):
                self._copies[node] = self._graph.call_function(_dense, (self._copies[node], order))

    def _emit_segment(self, stage: _Stage, outputs: list[fx.Node]) -> None:
        if not outputs:
            return
        symbols = sorted(set().union(*map(symbols_of, stage.nodes)))
        frozen = [node for node in stage.inputs if node in self._frozen]
        inputs = [node for node in stage.inputs if node not in self._frozen]
        segment = Segment(Outline(symbols, frozen, inputs, list(stage.nodes), outputs, self._exact))
        operands = [list(map(self._copy_of, nodes)) for nodes in (frozen, inputs)]
        results = self._graph.call_function(segment.run, ([*map(self._size, symbols)], *operands))
        for number, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, number))

    def _size(self, symbol: str) -> fx.Node:
        node, axis, _ = self._sources[symbol]
        given = self._copies[node]
        return given if axis is None else self._graph.call_method("size", (given, axis))

    def _copy_of(self, node: fx.Node) -> fx.Node:
        """The node in the new graph. Views and numbers are copied when they are first needed."""
        if node not in self._copies:
            self._copies[node] = self._graph.node_copy(node, self._copy_of)
        return self._copies[node]


def _reads_data(node: fx.Node) -> bool:
    """Whether a number comes from a tensor's elements."""
    return torch.Tag.data_dependent_output in getattr(node.target, "tags", ())


def _bases(node: fx.Node) -> list[fx.Node]:
    """What must have been computed before PyTorch can have a value, past views and numbers."""
    if node.op == "call_function" and (
        is_view(node) or (is_number(node) and not _reads_data(node))
    ):
        return [base for operand in node.all_input_nodes for base in _bases(operand)]
    return [node]


def _dense(x: torch.Tensor, order: tuple[int, ...]) -> torch.Tensor:
    return x.permute(order).contiguous().permute(shapes.inverse_order(order))


def _boxed(run: Callable[[list[Any]], Any]) -> Callable[..., Any]:
    def call(inputs: list[Any]) -> Any:
        return run(inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call
