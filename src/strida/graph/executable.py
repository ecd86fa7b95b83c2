"""Compiles a function, and runs it."""

import functools
import gc
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, TypeAlias

import numpy as np

from strida import ops
from strida.core import settings
from strida.core.device import Device
from strida.core.dtypes import Array
from strida.core.errors import blame
from strida.core.spec import Strided
from strida.graph import arena
from strida.graph.fusion import fuse
from strida.graph.ir import Function
from strida.graph.layout import ARENA, CONSTANT, COUNTER, Place
from strida.graph.lowering import BYTE, Lowering, Step
from strida.graph.passes import run_passes
from strida.graph.printing import as_text
from strida.graph.tuning import Tuner
from strida.kernel.calling import NO_ARRAY, Launch
from strida.ops.failures import explain_failure, run_reference

# Takes a run's arrays: the inputs, the results, and the arena.
Segment: TypeAlias = Callable[[tuple[Array, ...]], None]

REMEMBERED_STRIDES = 8
SMALLEST_ARENA = 32 * 2**10  # So that it comes from the device's pool.


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A graph is many small objects without cycles, and scanning them can double the time."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Compiled:
    """A function after its passes. It is lowered for the strides that its inputs have."""

    def __init__(self, function: Function, device: Device, optimize: bool, tune: bool) -> None:
        self.device, self.optimize, self.tune = device, optimize, tune
        with _collector_paused():
            self.function = fuse(run_passes(function, optimize), optimize)
        if settings.debug_level() >= settings.DEBUG_GRAPHS:
            print(f"strida: after fusion\n{as_text(self.function)}", file=sys.stderr)
        self._executables: dict[tuple[Any, ...], Executable] = {}

    def for_dense_inputs(self) -> "Executable":
        forms = (Strided.dense(x.spec, tuple(range(len(x.shape)))) for x in self.function.inputs)
        return self._executable(
            tuple(tuple(s * f.dtype.itemsize for s in f.strides) for f in forms)
        )

    def for_inputs(self, arrays: Sequence[Array]) -> "Executable":
        key = tuple([array.strides for array in arrays])
        return self._executables.get(key) or self._executable(key)

    def _executable(self, byte_strides: tuple[tuple[int, ...], ...]) -> "Executable":
        if (found := self._executables.get(byte_strides)) is not None:
            return found
        feeds = [
            Strided(x.shape, x.dtype, tuple(step // x.dtype.itemsize for step in strides))
            for x, strides in zip(self.function.inputs, byte_strides, strict=True)
        ]
        with _collector_paused():
            made = Executable(self, feeds)
        # A new table, so that another thread never sees one that is changing.
        recent = list(self._executables.items())[1 - REMEMBERED_STRIDES :]
        self._executables = dict([*recent, (byte_strides, made)])
        return made

    def run(self, arrays: Sequence[Array]) -> tuple[Array, ...]:
        return self.for_inputs(arrays).run(arrays)


class Executable:
    """Nothing in it changes after it is made, and each run has an arena of its own."""

    def __init__(self, compiled: Compiled, feeds: Sequence[Strided]) -> None:
        self.device = device = compiled.device
        self.tuner = Tuner(device, compiled.tune)
        lowered = Lowering(compiled.function, feeds, device, self.tuner.plan)
        self.steps, self._buffers = lowered.steps, lowered.buffers  # Buffers keep constants alive.
        self._results = slice(len(feeds), len(feeds) + len(lowered.results))
        self.arena_bytes = _assign_memory(lowered, len(feeds))
        forms = [place.form for place in lowered.results]
        if self.arena_bytes:
            forms.append(Strided((max(self.arena_bytes, SMALLEST_ARENA),), BYTE, (1,)))
        self._allocators = [device.allocator(form) for form in forms]
        # Only the options: a reference to `compiled` would make a cycle, and delay freeing.
        self._compile = functools.partial(
            Compiled, device=device, optimize=compiled.optimize, tune=compiled.tune
        )
        self._hosts = {id(step): self._host(step) for step in self.steps if step.launches is None}
        self._segments: list[Segment] = []
        for is_host, group in itertools.groupby(self.steps, lambda step: step.launches is None):
            steps = list(group)
            self._segments += map(self.segment_for, steps) if is_host else [self._native(steps)]
        if settings.debug_level() >= settings.DEBUG_TIMINGS:
            self._segments = [functools.partial(_timed, len(self.steps), self._segments)]

    def arrays_for(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        return (*inputs, *[allocate() for allocate in self._allocators])

    def run(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        arrays = self.arrays_for(inputs)
        for segment in self._segments:
            segment(arrays)
        return arrays[self._results]

    def segment_for(self, step: Step) -> Segment:
        return self._hosts[id(step)] if step.launches is None else self._native([step])

    def _native(self, steps: list[Step]) -> Segment:
        owners = [step for step in steps for _ in step.launches or ()]
        program = self.device.link([launch for step in steps for launch in _bound(step)])

        def segment(arrays: tuple[Array, ...]) -> None:
            if failure := program(arrays):
                _explain(owners[failure.launch], arrays)

        return segment

    def _host(self, step: Step) -> Segment:
        op, inputs, _, attributes = step.problem
        if op in ops.CONTROL_FLOW:
            attributes = tuple(map(self._compile, attributes))
            self.arena_bytes += max(inner.for_dense_inputs().arena_bytes for inner in attributes)

        def segment(arrays: tuple[Array, ...]) -> None:
            views = [_view(place, arrays) for place in step.places]
            for view in views[: len(inputs)]:
                view.flags.writeable = False
            with blame(op):
                results = run_reference(op, views[: len(inputs)], attributes)
            for view, result in zip(views[len(inputs) :], results, strict=True):
                view[...] = result

        return segment


def _assign_memory(lowered: Lowering, inputs: int) -> int:
    """Tell each buffer which of a run's arrays it lies in. Returns the size of the arena."""
    for position, place in enumerate(lowered.results, inputs):
        place.buffer.array = position
    inside = []
    for buffer in lowered.buffers:
        if buffer.kind in (CONSTANT, COUNTER):
            buffer.array = NO_ARRAY
            buffer.start = 0 if buffer.data is None else buffer.data.ctypes.data
        elif buffer.kind == ARENA and buffer.nbytes and buffer.first_step >= 0:
            buffer.array = inputs + len(lowered.results)
            inside.append(buffer)
    return arena.lay_out(inside)


def _bound(step: Step) -> list[Launch]:
    bindings = tuple([place.binding for place in step.places])
    launches = []
    for launch in step.launches or ():
        own = bindings
        if launch.buffers is not None:
            own = tuple([(bindings[n][0], bindings[n][1] + more) for n, more in launch.buffers])
        launches.append(launch._replace(buffers=own))
    return launches


def _view(place: Place, arrays: tuple[Array, ...]) -> Array:
    (array, address), (shape, dtype, strides) = place.binding, place.form
    if 0 in shape:
        return np.empty(shape, dtype)
    owner = place.buffer.data if array == NO_ARRAY else arrays[array]
    interface = {
        "version": 3,
        "data": (address + (0 if array == NO_ARRAY else arrays[array].ctypes.data), False),
        "shape": shape,
        "strides": tuple(stride * dtype.itemsize for stride in strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    view: Array = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(
        dtype
    )
    return view


def _explain(step: Step, arrays: tuple[Array, ...]) -> None:
    op, inputs, _, attributes = step.problem
    with blame(op):
        explain_failure(op, [_view(p, arrays) for p in step.places[: len(inputs)]], attributes)


def _timed(steps: int, segments: list[Segment], arrays: tuple[Array, ...]) -> None:
    start = time.perf_counter()
    for segment in segments:
        segment(arrays)
    elapsed = (time.perf_counter() - start) * 1e3
    print(f"strida: a program of {steps} steps ran in {elapsed:.3f} ms", file=sys.stderr)
