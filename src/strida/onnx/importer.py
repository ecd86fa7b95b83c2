"""Imports an ONNX graph by tracing: each node calls strida's functions on its inputs.

The arithmetic on shapes is worked out while tracing, on numbers or on symbolic extents, and leaves
nothing behind. Nodes that read only weights are evaluated once, beforehand, so that all programs
share the results.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import numpy as np

from strida.compiler.folding import SMALL
from strida.compiler.frozen import freeze, is_frozen
from strida.compiler.recipes import note_opaque_read, note_read, watching_reads
from strida.core.cache import Cache
from strida.core.device import Device
from strida.core.dims import Dim
from strida.core.dims.signature import Labels
from strida.core.dims.substitution import mapped, specialised
from strida.core.errors import MALFORMED, DeviceError, ModelError, StridaError, TracingError
from strida.core.spec import Spec
from strida.onnx import operators, precision, qdq
from strida.onnx.description import OnnxGraph, OnnxNode
from strida.onnx.operators.panels import READERS
from strida.onnx.operators.values import OnnxValue
from strida.onnx.precision import MarkedValue, Widened
from strida.onnx.quantised_nodes import CHECKED
from strida.onnx.reading import expansion
from strida.tensor.devices import CPU
from strida.tensor.operands import snapshot
from strida.tensor.tensor import Tensor, is_plain, wrap
from strida.transforms import trees
from strida.transforms.recorder import Traced, lifted
from strida.transforms.tape import Tracked

MOST_INNER_GRAPHS = 1024
# A gradient would pass through their scales alone, and mean nothing.
QUANTISING = frozenset([
    "DynamicQuantizeLinear", "QuantizeLinear", "com.microsoft.DynamicQuantizeLSTM",
    "com.microsoft.DynamicQuantizeMatMul", "com.microsoft.QuantizeLinear",
])  # fmt: skip


class SpecialisedValue:
    """A small array whose numbers a trace knows. It is compared by its content.

    Integers that have `labels` become symbolic extents, so a new value causes no new trace.
    """

    __slots__ = ("key", "labels", "tensor")

    def __init__(self, x: Tensor, labels: Labels | None = None) -> None:
        array = np.array(x._array)
        array.flags.writeable = False
        self.tensor, self.key = wrap(array), (array.shape, array.dtype, array.tobytes())
        self.labels = labels

    @property
    def integers(self) -> tuple[int, ...]:
        return tuple(self.tensor._array.ravel().tolist())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SpecialisedValue) and self.key == other.key


# A graph's values by name.
Values: TypeAlias = dict[str, MarkedValue | SpecialisedValue]
# It gives a graph's outputs from its inputs and captures.
GraphFunction: TypeAlias = Callable[[Values], list[OnnxValue]]


class Importer:
    """The nodes that some outputs need, and the constants that those nodes read."""

    def __init__(
        self,
        graph: OnnxGraph,
        fed: Iterable[str],
        outputs: Sequence[str],
        device: Device,
        outer_constants: Values,
        as_function: Callable[
            [OnnxGraph, Sequence[str], Sequence[str], Device, Values], GraphFunction
        ],
    ) -> None:
        """`fed` names the values that each run gives, which may include constants.

        `as_function` takes the arguments before it, and makes an inner graph callable.
        """
        self.outputs, self.device, self._as_function = outputs, device, as_function
        self._inner: Cache[object, GraphFunction] = Cache(MOST_INNER_GRAPHS)
        self.constants: Values = {name: wrap(array) for name, array in graph.constants.items()}
        self.constants |= outer_constants
        for name in fed:
            self.constants.pop(name, None)
        fixed = {name: w for name, w in graph.constants.items() if name in self.constants}
        graph = replace(graph, nodes=qdq.rewritten(graph.nodes, fixed))
        with watching_reads() as self._reads_by_folding:
            self.nodes = [node for node in graph.nodes_for(outputs) if not self._fold(node)]
        read = {*outputs, *(name for node in self.nodes for name in node.reads)}
        self.constants = {name: x for name, x in self.constants.items() if name in read}

    def _fold(self, node: OnnxNode) -> bool:
        """Turn the node's results into constants, if it reads nothing else."""
        if node.subgraphs or operators.is_random(node):
            return False
        if not all(map(self.is_constant, node.reads)):
            return False
        with np.errstate(all="ignore"):
            self.constants |= map_tensors(self.evaluate(node, {}), _frozen)
        return True

    def is_constant(self, name: str) -> bool:
        return name in self.constants

    def trace(self, fed: Values) -> list[OnnxValue]:
        """The outputs, with all the nodes as part of the current trace."""
        values = dict(fed)
        if self._reads_by_folding.has_opaque:  # Only the outermost graph is hashed after folding.
            note_opaque_read()
        if self.device is CPU:
            # Once for all its readers, so that their gradients are summed before rounding.
            values |= {n: precision.widened(x) for n, x in fed.items() if isinstance(x, Tracked)}
        for node in self.nodes:
            values |= self.evaluate(node, values)
        return self.results(values)

    def results(self, values: Values) -> list[OnnxValue]:
        for x in trees.flatten([self.constants.get(name) for name in self.outputs])[0]:
            if isinstance(x, Tensor):  # A later node may compute with it at once.
                note_read(x._array)
        return [precision.rounded(self._read(name, values)) for name in self.outputs]

    def evaluate(self, node: OnnxNode, values: Values) -> Values:
        """A node's results by name. Its errors name it."""
        inputs = [self._input(name, values) if name else None for name in node.inputs]
        apply = partial(self._apply, node, values)
        try:
            if self.device is CPU and precision.has_halves(inputs):
                return dict(precision.in_float32(node, inputs, apply))
            return dict(apply(list(map(precision.rounded, inputs))))
        except StridaError as error:
            error.args = (f"{node}: {error}",)
            raise
        except MemoryError as error:
            raise DeviceError(f"{node}: out of memory. {error}") from None
        except MALFORMED as error:
            received = ", ".join(map(_summary, inputs))
            raise ModelError(f"{node} cannot work with its inputs ({received}): {error}") from error

    def _read(self, name: str, values: Values) -> MarkedValue:
        value = values[name] if name in values else self.constants[name]
        return value.tensor if isinstance(value, SpecialisedValue) else value

    def _input(self, name: str, values: Values) -> MarkedValue:
        """A large constant joins the graph, so that all shapes share what is computed from it."""
        x = self._read(name, values)
        data = precision.unmarked(x)
        if type(data) is list and name not in values:
            note_opaque_read()  # The tensors of a constant sequence are not lifted.
        if (
            name in values
            or not (isinstance(data, Tensor) and is_plain(data))
            or data.size <= SMALL
        ):
            return x
        others = (each.tensor if type(each) is Widened else each for each in values.values())
        data = lifted(data, next((each for each in others if type(each) is Traced), None))
        if is_plain(data):
            note_read(data._array)
        return x._replace(tensor=data) if isinstance(x, Widened) else data

    def _apply(
        self, node: OnnxNode, values: Values, inputs: list[OnnxValue]
    ) -> Mapping[str, OnnxValue]:
        if node.op in QUANTISING and Tracked in map(type, inputs):
            raise TracingError("it rounds to integers, so it has no gradient; use the float model")
        if node.reads_levels:
            return {node.outputs[0]: qdq.evaluate(node, inputs)}
        if node.op in CHECKED and not node.reads_panels:
            from strida.onnx.quantised_checks import check_traced  # Most models never need it.

            check_traced(node, inputs)
        if node.packings is not None:
            from strida.onnx.operators.blockwise import evaluate_four_bit

            return {node.outputs[0]: evaluate_four_bit(node, inputs)}
        if node.reads_panels and node.op in READERS:
            return {node.outputs[0]: READERS[node.op](*inputs)}
        if node.unexpanded is not None:
            return self._call_function(node, inputs)
        subgraphs = {key: self._bound(graph, values) for key, graph in node.subgraphs.items()}
        return operators.TABLE[node.op].evaluate(node, inputs, subgraphs)

    def _call_function(self, node: OnnxNode, inputs: list[OnnxValue]) -> dict[str, OnnxValue]:
        """For an operator that ONNX defines as a function of its inputs' types."""
        if any(isinstance(x, list) for x in inputs):
            raise ModelError("it takes tensors, not sequences")
        specs = [Spec(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]
        try:
            function = self._expanded(node, mapped(specs, lambda n: None if type(n) is Dim else n))
        except ModelError:  # Some definitions need to know an extent.
            function = self._expanded(node, specialised(specs))
        results = function({f"input {n}": x for n, x in enumerate(inputs) if x is not None})
        return dict(zip(filter(None, node.outputs), results, strict=True))

    def _expanded(self, node: OnnxNode, specs: Sequence[Spec | None]) -> GraphFunction:
        key = (node.unexpanded, *specs)
        return self._inner.get(key) or self._remember(key, expansion(node, specs), ())

    def _bound(self, graph: OnnxGraph, values: Values) -> operators.OnnxSubgraph:
        names = [x.name for x in graph.inputs]
        captured = {name: values[name] for name in graph.captures if name in values}

        def run(*arguments: OnnxValue) -> list[OnnxValue]:
            function = self._inner.get(graph) or self._remember(graph, graph, names)
            return function(captured | dict(zip(names, arguments, strict=True)))

        return operators.OnnxSubgraph(run, graph.outputs, list(captured.values()))

    def _remember(self, key: object, graph: OnnxGraph, fed: Sequence[str]) -> GraphFunction:
        shared = {name: self.constants[name] for name in graph.captures if name in self.constants}
        function = self._as_function(
            graph, fed, [y.name for y in graph.outputs], self.device, shared
        )
        return self._inner.get_or_make(key, lambda: function)


def map_tensors(values: Values, change: Callable[[Tensor], Tensor]) -> Values:
    leaves, structure = trees.flatten(values)
    changed = [change(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return dict(trees.unflatten(structure, changed))


def _frozen(x: Tensor) -> Tensor:
    return x if is_frozen(x._array) else wrap(freeze(snapshot(x._array)))


def _summary(value: MarkedValue) -> str:
    if isinstance(value, Widened):
        return f"{value.dtype} {value.tensor.shape}"
    if isinstance(value, Tensor):
        return f"{value.dtype} {value.shape}"
    return "nothing" if value is None else f"a sequence of {len(value)}"
