"""Runs a graph as a few compiled *segments*.

A segment is traced until a node needs to know a value: a shape that was computed from the data,
say, or a condition. If that value is small, the next segment is traced for it in particular.
Otherwise the node runs *alone*, on the host, and tracing goes on behind it.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strida.compiler.frozen import freeze, is_frozen
from strida.compiler.passes.constants import SMALL
from strida.core.cache import Cache
from strida.core.device import Device
from strida.core.errors import MALFORMED, DeviceError, ModelError, StridaError, TracingError
from strida.core.spec import Spec
from strida.onnx import operators, precision
from strida.onnx.description import OnnxGraph, OnnxNode
from strida.onnx.operators.values import IN_SEGMENT, GraphBreak, NeedsSpecialisation
from strida.onnx.reading import expansion
from strida.tensor.devices import CPU
from strida.tensor.operands import snapshot
from strida.tensor.symbolic import Symbolic, any_symbolic, is_tracing
from strida.tensor.tensor import Tensor, as_tensor, is_plain, wrap
from strida.transforms import trees
from strida.transforms.jit import Jitted
from strida.transforms.recorder import Traced, lifted
from strida.transforms.tape import Tracked

# By name: tensors, `Widened` ones, lists of them for sequences, and None for empty optionals.
Values: TypeAlias = dict[str, Any]

MOST_KNOWN_ELEMENTS = 64
MOST_INNER_RUNNERS = 1024
# A gradient would pass through their scales alone, and mean nothing.
QUANTISING = frozenset([
    "DynamicQuantizeLinear", "QuantizeLinear", "com.microsoft.DynamicQuantizeLSTM",
    "com.microsoft.DynamicQuantizeMatMul", "com.microsoft.QuantizeLinear",
])  # fmt: skip


class SpecialisedValue:
    """A small array that a segment is traced for. It is compared by its content."""

    __slots__ = ("key", "tensor")

    def __init__(self, x: Tensor) -> None:
        array = np.array(x._array)
        array.flags.writeable = False
        self.tensor, self.key = wrap(array), (array.shape, array.dtype, array.tobytes())

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: Any) -> bool:
        return bool(self.key == other.key)


class Stop(NamedTuple):
    position: int  # Of the first node that is not in the segment.
    wanted: str | None  # The value that it must know, or None if it must run alone.


class RunHooks:
    """Is told of the parts of a run, and carries them out. This one does no more."""

    def segment(self, segment: Jitted[..., Any], *arguments: Any) -> Any:
        return segment(*arguments)

    def host_step(self, node: OnnxNode, run: Callable[[], Values]) -> Values:
        return run()


NO_HOOKS = RunHooks()


class Runner:
    def __init__(
        self,
        graph: OnnxGraph,
        fed: Iterable[str],
        outputs: Sequence[str],
        device: Device = CPU,
        outer_constants: Mapping[str, Any] | None = None,
        *,
        tune: bool = False,
    ) -> None:
        """`fed` names the values that each run gives, which may include constants."""
        self.outputs, self.device = outputs, device
        self._constants: Values = {name: wrap(array) for name, array in graph.constants.items()}
        self._constants |= outer_constants or {}
        for name in fed:
            self._constants.pop(name, None)
        self._inner: Cache[Any, Runner] = Cache(MOST_INNER_RUNNERS)
        self._nodes = [node for node in graph.nodes_for(outputs) if not self._fold(node)]
        self._last_use = {name: n for n, node in enumerate(self._nodes) for name in node.reads}
        self._last_use |= dict.fromkeys(outputs, len(self._nodes))
        self._constants = self._live(self._constants, 0)
        # A bound method would make a cycle, and keep the weights until the collector runs.
        trace: Any = weakref.WeakMethod(self._trace)
        self._segment = Jitted(lambda start, given: trace()(start, given), "start", tune)

    def _fold(self, node: OnnxNode) -> bool:
        if node.subgraphs or operators.is_random(node):
            return False
        if not all(name in self._constants for name in node.reads):
            return False
        with np.errstate(all="ignore"):
            self._constants |= _each_tensor(self._evaluate(node, {}), _frozen)
        return True

    def _live(self, values: Values, position: int) -> Values:
        return {name: x for name, x in values.items() if self._last_use.get(name, -1) >= position}

    def _read(self, name: str, values: Values) -> Any:
        value = values[name] if name in values else self._constants[name]
        return value.tensor if type(value) is SpecialisedValue else value

    def __call__(self, values: Values, hooks: RunHooks = NO_HOOKS) -> list[Any]:
        """Under a trace, all the nodes become part of it."""
        with np.errstate(all="ignore"):
            if not (is_tracing() or any_symbolic(trees.flatten(values)[0])):
                return self._run(values, hooks)
            values = dict(values)
            if self.device is CPU:
                # Once for all its readers, so that their gradients are summed before rounding.
                values |= {n: precision.widened(x) for n, x in values.items() if type(x) is Tracked}
            for node in self._nodes:
                values |= self._evaluate(node, values)
            return self._results(values)

    def _results(self, values: Values) -> list[Any]:
        return [precision.rounded(self._read(name, values)) for name in self.outputs]

    def _run(self, fed: Values, hooks: RunHooks) -> list[Any]:
        values, position = fed, 0
        while position < len(self._nodes):
            values = self._live(values, position)
            if self.device is not CPU:
                values = _each_tensor(values, lambda x: x.on(self.device))
            made, (position, wanted) = hooks.segment(self._segment, position, values)
            values |= made
            if wanted is not None:
                values[wanted] = SpecialisedValue(values[wanted])
            elif position < len(self._nodes):
                values |= self._run_alone(self._nodes[position], values, hooks)
                position += 1
        return self._results(values)

    def _run_alone(self, node: OnnxNode, values: Values, hooks: RunHooks) -> Values:
        operands = {name: values[name] for name in node.reads if name in values}
        if self.device is not CPU and not node.subgraphs:
            operands = _each_tensor(operands, lambda x: x.to_device(CPU))
        return hooks.host_step(node, lambda: self._evaluate(node, operands))

    def _trace(self, start: int, given: Values) -> tuple[Values, Stop]:
        values, stop, token = dict(given), Stop(len(self._nodes), None), IN_SEGMENT.set(True)
        try:
            for position in range(start, len(self._nodes)):
                values |= self._evaluate(self._nodes[position], values)
        except GraphBreak as error:
            stop = Stop(position, _wanted(error, self._nodes[position], values))
        finally:
            IN_SEGMENT.reset(token)
        made = {n: x for n, x in self._live(values, stop.position).items() if n not in given}
        if stop.position == len(self._nodes):  # So that the last kernels do the rounding.
            made = {name: precision.rounded(x) for name, x in made.items()}
        return {name: _kept(x) for name, x in made.items()}, stop

    def _input(self, name: str, values: Values) -> Any:
        x = self._read(name, values)
        if name in values or not is_plain(data := precision.unmarked(x)) or data.size <= SMALL:
            return x
        others = map(precision.unmarked, values.values())
        data = lifted(data, next((each for each in others if type(each) is Traced), None))
        return x._replace(tensor=data) if type(x) is precision.Widened else data

    def _evaluate(self, node: OnnxNode, values: Values) -> Values:
        inputs = [self._input(name, values) if name else None for name in node.inputs]
        try:
            if self.device is CPU and precision.has_halves(inputs):
                return precision.in_float32(node, inputs, partial(self._apply, node, values))
            return self._apply(node, values, inputs)
        except StridaError as error:
            error.args = (f"{node}: {error}",)
            raise
        except MemoryError as error:
            raise DeviceError(f"{node}: out of memory. {error}") from None
        except MALFORMED as error:
            received = ", ".join(map(_summary, inputs))
            raise ModelError(f"{node} cannot work with its inputs ({received}): {error}") from error

    def _apply(self, node: OnnxNode, values: Values, inputs: list[Any]) -> Values:
        if node.op in QUANTISING and Tracked in map(type, inputs):
            raise TracingError("it rounds to integers, so it has no gradient; use the float model")
        if node.unexpanded is not None:
            return self._call_function(node, inputs)
        bodies = {key: self._body(graph, values) for key, graph in node.subgraphs.items()}
        return operators.TABLE[node.op].evaluate(node, inputs, bodies)

    def _call_function(self, node: OnnxNode, inputs: list[Any]) -> Values:
        specs = [None if x is None else Spec(x.shape, x.dtype) for x in inputs]
        if (runner := self._inner.get(key := (node.unexpanded, *specs))) is None:
            graph = expansion(node, specs)
            runner = Runner(graph, (), [y.name for y in graph.outputs], self.device)
            self._remember(key, runner)
        results = runner({f"input {n}": x for n, x in enumerate(inputs) if x is not None})
        return dict(zip(filter(None, node.outputs), results, strict=True))

    def _remember(self, key: Any, runner: "Runner") -> None:
        self._inner.get_or_make(key, lambda: runner)

    def _body(self, graph: OnnxGraph, values: Values) -> operators.OnnxSubgraph:
        names = [x.name for x in graph.inputs]

        def call(*arguments: Any) -> list[Any]:
            if (runner := self._inner.get(graph)) is None:
                shared = {n: self._constants[n] for n in graph.captures if n in self._constants}
                runner = Runner(graph, names, [y.name for y in graph.outputs], self.device, shared)
                self._remember(graph, runner)
            captured = {name: values[name] for name in graph.captures if name in values}
            return runner(captured | dict(zip(names, arguments, strict=True)))

        return operators.OnnxSubgraph(call, graph.outputs)


def _each_tensor(values: Values, change: Callable[[Tensor], Tensor]) -> Values:
    leaves, structure = trees.flatten(values)
    changed = [change(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    return dict(trees.unflatten(structure, changed))


def _frozen(x: Tensor) -> Tensor:
    array = as_tensor(x)._array
    return x if is_frozen(array) else wrap(freeze(snapshot(array)))


def _kept(value: Any) -> Any:
    """What was worked out from shapes alone stays known to later segments."""
    is_concrete = isinstance(value, Tensor) and not isinstance(value, Symbolic)
    return SpecialisedValue(value) if is_concrete and value.size <= MOST_KNOWN_ELEMENTS else value


def _wanted(error: GraphBreak, node: OnnxNode, values: Values) -> str | None:
    if not isinstance(error, NeedsSpecialisation) or error.value.size > MOST_KNOWN_ELEMENTS:
        return None
    return next((name for name in node.reads if values.get(name) is error.value), None)


def _summary(value: Any) -> str:
    if isinstance(value, Tensor | precision.Widened):
        return f"{value.dtype} {precision.unmarked(value).shape}"
    return "nothing" if value is None else f"a sequence of {len(value)}"
