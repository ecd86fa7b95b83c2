"""The trace that saves what a backward pass will need.

It applies each operator at once, one level down: eagerly, or into a graph or another tape. The
backward pass applies the gradient rules at that level too, so gradients compile and nest.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from strida import ops
from strida.core import dtypes
from strida.core.device import Device
from strida.core.errors import TracingError
from strida.core.spec import Spec
from strida.functions.creation import zeros
from strida.functions.types import astype
from strida.functions.views import broadcast_to
from strida.ops import traits
from strida.ops.attributes import Attributes, BasicIndex, BasicKey, IntoSlices, IntoView, expect
from strida.ops.derivatives import Backward, SlicesRead
from strida.ops.emitting import Operators
from strida.tensor.dispatch import emit
from strida.tensor.operands import as_tensors, snapshot
from strida.tensor.symbolic import Symbolic, Trace
from strida.tensor.tensor import Tensor, wrap

OPERATORS = Operators(emit)


class Tracked(Symbolic):
    """A float value that depends on what is being differentiated."""

    __slots__ = ("_number", "_primal")
    _advice = "Its gradient would be lost: return it with has_aux=True, or use sd.stop_gradient"

    def __init__(self, tape: "Tape", primal: Tensor, number: int) -> None:
        self._trace, self._primal, self._number = tape, primal, number
        self._spec = Spec(primal.shape, primal.dtype)

    def __format__(self, spec: str) -> str:
        return format(self._primal, spec)

    @property
    def device(self) -> Device:
        return self._primal.device

    @property
    def _peer_device(self) -> Device:
        return self._primal._peer_device


class Entry(NamedTuple):
    """It refers to values by number, so that only those that `backward` saved stay in memory."""

    operator: ops.Operator
    backward: Backward[Tensor]
    inputs: list[int | None]
    results: list[tuple[int | None, Spec]]


class Tape(Trace):
    def __init__(self) -> None:
        super().__init__()
        self.entries: list[Entry] = []
        self._count = 0

    def track(self, primal: Tensor) -> Tracked:
        self._count += 1
        return Tracked(self, primal, self._count)

    def number_of(self, x: Any) -> int | None:
        return x._number if type(x) is Tracked and x._trace is self else None

    def primal_of(self, x: Any) -> Any:
        return x._primal if type(x) is Tracked and x._trace is self else x

    def apply(
        self, operator: ops.Operator, inputs: Sequence[Any], attributes: Attributes
    ) -> Sequence[Tensor]:
        inputs = as_tensors(operator, inputs)
        numbers, specs = list(map(self.number_of, inputs)), [Spec(x.shape, x.dtype) for x in inputs]
        wanted = [number is not None for number in numbers]
        backward: Backward[Tensor] = Backward(operator.gradient, specs, attributes, wanted)
        operands = list(map(self.primal_of, inputs))
        for n in backward.inputs_read():
            # The caller may change an array of its own before the backward pass reads it.
            if not isinstance(inputs[n], Symbolic):
                operands[n] = _kept(inputs[n])
            backward.inputs[n] = operands[n]
        results = emit(operator.name, operands, backward.attributes)
        results = results if isinstance(results, tuple) else (results,)
        if operator.name in traits.STOPS_GRADIENT:
            return results
        if any(result.dtype.kind == "c" for result in results):
            raise TracingError("its result is complex, and gradients are for real numbers only")
        shown = [self.track(y) if dtypes.is_float(y.dtype) else y for y in results]
        if any(type(y) is Tracked for y in shown):
            backward.results = {n: results[n] for n in backward.results_read(len(results))}
            made = [(self.number_of(y), Spec(y.shape, y.dtype)) for y in shown]
            self.entries.append(Entry(operator, backward, numbers, made))
        if backward.attributes is attributes:
            return shown
        return shown[: len(operator.infer(specs, attributes))]

    def detach_from(self, visible: Iterable[Any]) -> None:
        """Copy the saved values that the caller could change through one of these tensors."""
        owners = {id(_owner(x)) for x in visible if type(x) is Tensor}
        copies: dict[int, tuple[Tensor, Tensor]] = {}
        for saved in (
            each for e in self.entries for each in (e.backward.inputs, e.backward.results)
        ):
            for key, x in saved.items():
                if type(x) is Tensor and id(_owner(x)) in owners:
                    if id(x) not in copies:
                        copies[id(x)] = x, _kept(x)
                    saved[key] = copies[id(x)][1]

    def backward(self, gradients: dict[int, Tensor], keep: bool) -> dict[int, Tensor]:
        """From the gradients of some values to those of the inputs, both by number."""
        entries, sums = list(self.entries) if keep else self.entries, _Sums(gradients)
        while entries:
            entry = entries.pop()
            slices = sums.slices_read(entry) if len(entry.results) > 1 else [None]
            incoming = [sums.take(number) for number, _ in entry.results]
            if all(dy is None for dy in incoming):
                continue
            if entry.operator.name == "index":
                sums.add_slice(entry, incoming[0])
                continue
            outgoing = _input_gradients(entry, incoming, slices)
            for number, dx in zip(entry.inputs, outgoing, strict=True):
                if number is not None and dx is not None:
                    sums.add(number, dx)
        return sums.take_all()


class _Sums:
    """Gradients so far. Those of slices wait, or each would need a whole array of zeros."""

    def __init__(self, whole: dict[int, Tensor]) -> None:
        self._whole = whole
        self._slices: dict[int | None, list[tuple[Entry, Any]]] = defaultdict(list)

    def add(self, number: int, dx: Tensor) -> None:
        self._whole[number] = self._whole[number] + dx if number in self._whole else dx

    def add_slice(self, entry: Entry, dy: Any) -> None:
        self._slices[entry.inputs[0]].append((entry, dy))

    def slices_read(self, entry: Entry) -> SlicesRead:
        def keys(number: int | None) -> list[BasicKey]:
            reads = self._slices.get(number, ())
            return [expect(read.backward.attributes, BasicIndex).key for read, _ in reads]

        return [None if number in self._whole else keys(number) for number, _ in entry.results]

    def take(self, number: int | None) -> Tensor | None:
        if number is None:
            return None
        if parts := self._slices.pop(number, None):
            entries, values = zip(*parts, strict=True)
            shape = entries[0].backward.specs[0].shape
            keys = tuple(expect(entry.backward.attributes, BasicIndex).key for entry in entries)
            if len(parts) == 1:
                self.add(number, emit("embed", values, IntoView(shape, "index", BasicIndex(*keys))))
            else:
                self.add(number, emit("add_slices", values, IntoSlices(shape, keys)))
        return self._whole.pop(number, None)

    def take_all(self) -> dict[int, Any]:
        return {n: self.take(n) for n in [*(self._whole.keys() | self._slices.keys())] if n}


def _kept(x: Tensor) -> Tensor:
    """A copy that the caller cannot change."""
    return wrap(snapshot(x._array)) if x.device.is_host else astype(x, x.dtype)


def _owner(x: Tensor) -> Any:
    if x._view is not None:
        return x._view.storage
    base = x._array.base
    return base if isinstance(base, np.ndarray) else x._array


def _input_gradients(
    entry: Entry, given: Sequence[Tensor | None], slices: SlicesRead
) -> Sequence[Tensor | None]:
    operator = entry.operator
    if not operator.gradient:
        raise TracingError(
            f"{operator.name} has no gradient; pass its inputs through sd.stop_gradient to treat "
            "its result as a constant"
        )
    device = next(dy._peer_device for dy in given if dy is not None)
    pairs = zip(given, entry.results, strict=True)
    incoming = [_zeros(spec, device) if dy is None else dy for dy, (_, spec) in pairs]
    used = [dy is not None for dy in given]
    return entry.backward.run(OPERATORS, incoming, used, slices)


def _zeros(spec: Spec, device: Device) -> Tensor:
    return broadcast_to(zeros((), dtype=spec.dtype, device=device), spec.shape)
