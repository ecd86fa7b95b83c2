"""Traces FX nodes into a strida graph, and finds out which ones can be."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx

from strida.core.dims import Scope
from strida.core.dims.expressions import symbol
from strida.core.errors import StridaError
from strida.core.spec import Spec
from strida.functions.types import cast
from strida.tensor.symbolic import tracing
from strida.tensor.tensor import Tensor
from strida.torch.decompositions import is_random
from strida.torch.extents import evaluated, symbols_in
from strida.torch.nodes import (
    Source,
    dense_order,
    fake_of,
    is_item,
    is_number,
    is_view,
    tensors_in,
)
from strida.torch.operators import RULES
from strida.torch.operators.table import Stored, Unsupported
from strida.torch.sharing import DTYPES
from strida.transforms.recorder import Recorder

aten = torch.ops.aten
ASSIGNMENTS = (aten.slice_scatter.default, aten.select_scatter.default)


class Translation:
    """A graph under construction. `values` has the traced results of the FX nodes so far."""

    def __init__(self, extents: Mapping[str, int]) -> None:
        """`extents` has a value for each symbol, which decides the graph's guards."""
        self.scope = Scope(is_replayed=True) if extents else None
        self.extents = {
            name: symbol(self.scope, name, n) for name, n in extents.items() if self.scope
        }
        self.recorder = Recorder(scope=self.scope)
        self.values: dict[fx.Node, Any] = {}

    @classmethod
    @contextmanager
    def opened(cls, extents: Mapping[str, int]) -> Iterator["Translation"]:
        translation = cls(extents)
        with tracing(translation.recorder):
            yield translation

    def add_input(self, node: fx.Node) -> None:
        self.values[node] = self.recorder.input(self._spec(fake_of(node)))

    def add(self, node: fx.Node) -> None:
        if is_item(node):
            self.values[node] = self.values[node.args[0]][node.args[1]]
            return
        positional, named = fx.node.map_arg((node.args, node.kwargs), self._operand)
        like, rule = self._spec(fake_of(node)), RULES[node.target]
        context = {"stored": _stored(node.args[0])} if rule.takes_stored else {}
        results = rule.apply(node.target, positional, named, like, **context)
        self.values[node] = self._as_expected(results, like)

    def _operand(self, node: fx.Node) -> Any:
        return evaluated(fake_of(node), self.extents) if is_number(node) else self.values[node]

    def _spec(self, fake: Any) -> Any:
        if isinstance(fake, tuple | list):
            return list(map(self._spec, fake))
        if fake is None:
            return None
        return Spec(tuple(evaluated(n, self.extents) for n in fake.shape), DTYPES[fake.dtype])

    def _as_expected(self, result: Any, like: Any) -> Any:
        if isinstance(like, list):
            return [self._as_expected(*pair) for pair in zip(result, like, strict=True)]
        if result is None or like is None:
            return None
        traced: Tensor = cast(self.recorder.lift(result), like.dtype)
        if traced.shape != like.shape:
            raise Unsupported(f"strida's result has shape {traced.shape}, not {like.shape}")
        return traced


def _stored(node: fx.Node) -> Stored:
    base = node
    while is_view(base):
        base = base.args[0]
    return Stored(dense_order(fake_of(node)), is_input=base.op != "call_function")


def symbols_of(node: fx.Node) -> set[str]:
    """Those that its result and its operands depend on."""
    return symbols_in([fake_of(each) for each in (node, *node.all_input_nodes)])


def objection_to(node: fx.Node, sources: Mapping[str, Source]) -> str | None:
    """Why a node must stay in PyTorch, or None if strida can compute it."""
    if node.target not in RULES:
        return "it draws random numbers" if is_random(node.target) else "strida has no rule for it"
    results = tensors_in(fake_of(node))
    operands = [x for each in node.all_input_nodes for x in tensors_in(fake_of(each))]
    for fake in (*results, *operands):
        if objection := _objection_to_tensor(fake):
            return objection
    if not (symbols := symbols_of(node)) <= sources.keys():
        return "it has a number that depends on data, or is no size of an input"
    if _needs_its_strides(node) and any(dense_order(fake) is None for fake in results):
        return "its result is not dense"
    return _objection_of_rule(node, {name: sources[name].example for name in symbols})


def _needs_its_strides(node: fx.Node) -> bool:
    """PyTorch takes views itself, and the values for `y[key] = values` are only copied into y."""
    is_assigned = all(
        user.target in ASSIGNMENTS and user.args[0] is not node for user in node.users
    )
    return not (is_view(node) or is_assigned)


def _objection_to_tensor(fake: torch.Tensor) -> str | None:
    if fake.device.type != "cpu":
        return f"it runs on the device {fake.device.type}"
    if fake.layout != torch.strided or fake.is_neg():
        return "it has a tensor that is sparse, or lazily negated"
    return None if fake.dtype in DTYPES else f"it has a tensor of {fake.dtype}"


def _objection_of_rule(node: fx.Node, extents: Mapping[str, int]) -> str | None:
    """Trace it alone, which is the only sure way to know."""
    try:
        with Translation.opened(extents) as translation:
            for operand in node.all_input_nodes:
                if not is_number(operand):
                    translation.add_input(operand)
            translation.add(node)
    except (Unsupported, StridaError) as error:
        return str(error)
    return None
