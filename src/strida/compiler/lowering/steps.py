"""Turns fused nodes into steps: each with places for its operands, and launches or a host call."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from strida import ops
from strida.compiler.fusion.loops import without_revisits
from strida.compiler.ir import Function, Node, Value, number
from strida.compiler.lowering.layout import (
    ARENA,
    CONSTANT,
    COUNTER,
    INPUT,
    RESULT,
    VIEWS,
    Buffer,
    Place,
    order_after_reshape,
)
from strida.compiler.lowering.packing import packed_constant
from strida.core import shapes
from strida.core.device import Device
from strida.core.dtypes import is_half
from strida.core.spec import Spec, Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lib.stages import stages_of
from strida.ops.computation import Computation, LoopFusion, Term
from strida.ops.convolution import WEIGHT_GRADIENT
from strida.ops.pooling.operators import FAMILY as POOLING

BYTE = np.dtype("uint8")
SHORTEST_PART_IN_PLACE = 16
WIDEST_ROW_STEP = 4  # In elements.


class Problem(NamedTuple):
    """All that a step's launches depend on."""

    op: str
    inputs: tuple[Strided, ...]
    outputs: tuple[Strided, ...]
    attributes: Any


class Step(NamedTuple):
    problem: Problem
    places: tuple[Place, ...]  # The inputs, the outputs, and then any workspace.
    launches: Sequence[Launch] | None  # None for a host step.


Planner: TypeAlias = Callable[[Problem], Sequence[Launch] | None]


class Lowering:
    def __init__(
        self, function: Function, feeds: Sequence[Strided], device: Device, plan: Planner
    ) -> None:
        self.device, self.plan = device, plan
        self.steps: list[Step] = []
        self.buffers: list[Buffer] = []
        self.places: dict[Value, Place] = {}
        self.constants: dict[Value, Place] = {}
        for position, (value, strided) in enumerate(zip(function.inputs, feeds, strict=True)):
            self.places[value] = Place(Buffer(INPUT), 0, strided)
            self.places[value].buffer.array = position
        self._wholes, self._returned = _wholes_by_part(function), frozenset(function.outputs)
        for node in function.nodes:
            self._lower(node)
        self.results = [self._result(value) for value in function.outputs]

    def _place(self, value: Value) -> Place:
        if value not in self.places:
            assert value.data is not None
            self.buffers.append(buffer := Buffer(CONSTANT, value=value))
            self.places[value] = self.constants[value] = Place(buffer, 0, Strided.of(value.data))
        return self.places[value]

    def _in_memory(self, value: Value) -> Place:
        place = self._place(value)
        return self._copied(place) if place.buffer.kind == COUNTER else place

    def _new(self, spec: Spec, order: Sequence[int] | None = None) -> Place:
        self.buffers.append(buffer := Buffer(ARENA, spec.nbytes))
        return Place(buffer, 0, Strided.dense(spec, tuple(order or range(spec.ndim))))

    def _lower(self, node: Node) -> None:
        result = node.outputs[0]
        if 0 in result.shape and all(0 in value.shape for value in node.outputs):
            self.places.update((value, self._new(value.spec)) for value in node.outputs)
        elif node.op == "positions":
            self.places[result] = self._new(result.spec)
            self.places[result].buffer.kind = COUNTER
        elif node.op in VIEWS:
            self.places[result] = self._view(self._in_memory(node.inputs[0]), node)
        elif node.op in ASSEMBLED and result.dtype.kind != "c":
            self.places[result] = ASSEMBLED[node.op](self, node)
        else:
            self._compute(node)

    def _view(self, source: Place, node: Node) -> Place:
        shape = node.outputs[0].shape
        if view := source.viewed(node.op, shape, node.attributes):
            return view
        result = self._new(node.outputs[0].spec, order_after_reshape(source.strided, shape))
        destination = result.viewed("reshape", source.strided.shape, ())
        assert destination is not None
        self._copy(source, destination)
        return result

    def _compute(self, node: Node) -> None:
        inputs = list(
            map(self._place if node.op == "loop_fusion" else self._in_memory, node.inputs)
        )
        if node.op == "loop_fusion" and _revisits_scattered_rows(node.attributes, inputs):
            for part in without_revisits(node):
                self._lower(part)
            return
        has_kernel = self.device.has_kernel(node.op) and not _is_complex(node)
        order = _order_of_results(node, inputs) if has_kernel else None
        if node.op == "loop_fusion" and self._returned.issuperset(node.outputs):
            order = _order_of_updated_input(node, inputs) or order
        outputs = [
            self._home(value, order) if _writes_anywhere(node) else self._new(value.spec, order)
            for value in node.outputs
        ]
        op = "linear" if self._is_linear(node, inputs) else node.op
        may_run_whole = has_kernel or not node.parts
        is_added = may_run_whole and self._add(op, inputs, outputs, node.attributes, has_kernel)
        if is_added:
            self.places.update(zip(node.outputs, outputs, strict=True))
            return
        for part in node.parts:
            self._lower(part)

    def _is_linear(self, node: Node, inputs: Sequence[Place]) -> bool:
        if node.op != "matmul" or inputs[1].buffer.kind != CONSTANT or _is_complex(node):
            return False
        left, right = inputs[0].strided, inputs[1].strided
        is_plain = len(left.shape) <= 4 and len(right.shape) == 2 and not is_half(left.dtype)
        return is_plain and self.device.has_kernel("linear")

    def _home(self, value: Value, order: Sequence[int] | None) -> Place:
        """New memory for a result. For one that is joined to others, its part of the whole."""
        if value not in self._wholes:
            return self._new(value.spec, order)
        node = self._wholes[value]
        return self._part(node, node.inputs.index(value), order)

    def _part(self, node: Node, position: int, order: Sequence[int] | None) -> Place:
        """Where an input lies in a result that is put together, which its first part allocates."""
        (whole,), shape = node.outputs, node.inputs[position].shape
        if whole not in self.places:
            is_filled = sum(part.spec.size for part in node.inputs) == whole.spec.size
            self.places[whole] = (
                self._home(whole, order) if is_filled else self._zeros(whole.spec, order)
            )
        if node.op == "concat":
            (axis,) = node.attributes
            start = sum(part.shape[axis] for part in node.inputs[:position])
            key = shapes.along(axis, slice(start, start + shape[axis]))
        else:
            key = node.attributes[1][position]
        part = self.places[whole].viewed("index", shape, (key,))
        assert part is not None
        return part

    def _packed(self, launch: Launch, place: Place) -> Place:
        assert launch.packs is not None
        spec, constant = Spec((launch.packs[1],), BYTE), place.buffer.value
        if constant is None:
            packed = self._new(spec)
            self._append(
                Problem("pack", (place.strided,), (packed.strided,), ()), [place, packed], [launch]
            )
            return packed
        key = (launch.generator, launch.config, launch.chunks, *launch.sizes.values(), place.offset)
        if key not in constant.derived:
            constant.derived[key] = packed_constant(self.device, launch, place)
        return self._place(constant.derived[key])

    def _add(
        self,
        op: str,
        inputs: Sequence[Place],
        outputs: Sequence[Place],
        attributes: Any,
        has_kernel: bool,
    ) -> bool:
        """False if the device declines a fused node."""
        read, written = (tuple([place.strided for place in each]) for each in (inputs, outputs))
        problem, places = Problem(op, read, written, attributes), [*inputs, *outputs]
        launches = self.plan(problem) if has_kernel else None
        if has_kernel and launches is None:
            return False
        if launches and launches[0].packs:
            operand = launches[0].packs[0]
            places[operand], launches = self._packed(launches[0], places[operand]), launches[1:]
        if launches and launches[0].workspace_bytes:
            places.append(self._new(Spec((launches[0].workspace_bytes,), BYTE)))
        self._append(problem, places, launches)
        return True

    def _append(
        self, problem: Problem, places: Sequence[Place], launches: Sequence[Launch] | None
    ) -> None:
        for place in places:
            if place.buffer.first_step < 0:
                place.buffer.first_step = len(self.steps)
            place.buffer.last_step = len(self.steps)
        self.steps.append(Step(problem, tuple(places), launches))

    def _copy(self, source: Place, destination: Place) -> None:
        shape, dtype = destination.strided.spec
        if dtype.kind == "c":
            self._add("copy", [source], [destination], ("C",), has_kernel=False)
        elif 0 not in shape:
            counters = (0,) if source.buffer.kind == COUNTER else ()
            computation = Computation((dtype,), (Term("copy", (0,), dtype),), (1,), counters)
            self._add(
                "loop_fusion",
                [source],
                [destination],
                LoopFusion(computation, shape),
                has_kernel=True,
            )

    def _copied(self, source: Place, order: Sequence[int] | None = None) -> Place:
        copy = self._new(source.strided.spec, order or source.strided.memory_order())
        self._copy(source, copy)
        return copy

    def _zeros(self, spec: Spec, order: Sequence[int] | None = None) -> Place:
        result = self._new(spec, order)
        self._copy(self._place(number(0, spec.dtype)), result)
        return result

    def _joined(self, node: Node) -> Place:
        parts = list(map(self._place, node.inputs))
        order = _largest(parts).memory_order()
        for position, part in enumerate(parts):
            if part != (destination := self._part(node, position, order)):
                self._copy(part, destination)
        return self.places[node.outputs[0]]

    def _embed(self, node: Node) -> Place:
        (values,), (_, view, options) = node.inputs, node.attributes
        source, spec = self._place(values), node.outputs[0].spec
        result = self._zeros(
            spec, source.strided.memory_order() if len(values.shape) == spec.ndim else None
        )
        if 0 not in values.shape:
            shape = ops.get(view).infer([spec], options)[0].shape
            part = result.viewed(view, shape, options)
            assert part is not None
            self._copy(source, part)
        return result

    def _add_slices(self, node: Node) -> Place:
        if _interleaves(node):
            return self._joined(node)
        result = self._zeros(node.outputs[0].spec)
        dtype = result.strided.dtype
        computation = Computation((dtype, dtype), (Term("add", (0, 1), dtype),), (2,))
        for value, key in zip(node.inputs, node.attributes[1], strict=True):
            if 0 not in value.shape and (part := result.viewed("index", value.shape, (key,))):
                inputs, loop = [part, self._in_memory(value)], LoopFusion(computation, value.shape)
                self._add("loop_fusion", inputs, [part], loop, has_kernel=True)
        return result

    def _scatter_add(self, node: Node) -> Place:
        inputs, result = list(map(self._in_memory, node.inputs)), self._zeros(node.outputs[0].spec)
        if all(0 not in value.shape for value in node.inputs):
            self._add(node.op, inputs, [result], node.attributes, has_kernel=True)
        return result

    def _result(self, value: Value) -> Place:
        """Each result is an array of its own. Its last step writes it there, if that can be."""
        place = self._place(value)
        if place.buffer.kind != ARENA or not place.fills_buffer():
            place = self._copied(place)
        place.buffer.kind = RESULT
        return place


# Their results are put together by several steps.
ASSEMBLED = {
    "add_slices": Lowering._add_slices,
    "concat": Lowering._joined,
    "embed": Lowering._embed,
    "scatter_add": Lowering._scatter_add,
}


def _wholes_by_part(function: Function) -> dict[Value, Node]:
    """The first node that joins each value to others. Short rows are better copied."""
    found: dict[Value, Node] = {}
    for node in reversed(function.nodes):
        if node.op == "concat" and node.outputs[0].dtype.kind != "c":
            (axis,) = node.attributes
            found.update((x, node) for x in node.inputs if x.shape[axis] >= SHORTEST_PART_IN_PLACE)
        elif node.op == "add_slices" and _interleaves(node):
            found.update(dict.fromkeys(node.inputs, node))
    return {value: node for value, node in found.items() if value not in function.outputs}


def _interleaves(add_slices: Node) -> bool:
    """Whether its slices are different phases of the same steps, and so cannot overlap."""
    keys = add_slices.attributes[1]
    if not all(type(s) is slice and min(s.start or 0, s.step or 0) >= 0 for k in keys for s in k):
        return False
    steps = {tuple([s.step or 1 for s in key]) for key in keys}
    phases = {tuple([(s.start or 0) % (s.step or 1) for s in key]) for key in keys}
    return len(steps) == 1 and len(phases) == len(keys)


def _writes_anywhere(node: Node) -> bool:
    """Whether its results may have gaps."""
    return node.op in ("conv", "loop_fusion", "matmul", "gather") or node.op in POOLING


def _revisits_scattered_rows(loop: LoopFusion, inputs: Sequence[Place]) -> bool:
    """As instance norm does after a convolution. Fusion cannot know, since it sees no strides."""
    if not loop.axes or len(stages_of(loop.computation)) == 1:
        return False
    strides = _largest(inputs).strides_in(len(loop.shape))
    return min(abs(strides[axis]) for axis in loop.axes if loop.shape[axis] > 1) > WIDEST_ROW_STEP


def _is_complex(node: Node) -> bool:
    return node.op != "loop_fusion" and any(value.dtype.kind == "c" for value in node.inputs)


def _largest(places: Sequence[Place]) -> Strided:
    def stored(strided: Strided) -> int:
        return math.prod(
            [n for n, stride in zip(strided.shape, strided.strides, strict=True) if stride]
        )

    return max([place.strided for place in places], key=stored)


def _order_of_results(node: Node, inputs: Sequence[Place]) -> Sequence[int] | None:
    """Results lie in the order of the input that matters most, so that both are read in order."""
    ndim = len(node.outputs[0].shape)
    if node.op == "conv":
        return (0, *range(2, ndim), 1)
    if (
        node.op in ("matmul", WEIGHT_GRADIENT)
        or ndim < 2
        or (node.op == "gather" and ndim != len(node.inputs[0].shape))
    ):
        return None
    leading = _largest(inputs) if node.op == "loop_fusion" else inputs[0].strided
    return leading.with_rank(ndim).memory_order()


def _order_of_updated_input(loop: Node, inputs: Sequence[Place]) -> Sequence[int] | None:
    """A result such as a weight is fed in again, and with other strides would need a new plan."""
    fed = [place.strided for place in inputs if place.buffer.kind == INPUT]
    whole = [
        strided
        for strided in fed
        if strided.shape == loop.outputs[0].shape and not strided.is_broadcast
    ]
    return whole[0].memory_order() if whole else None
