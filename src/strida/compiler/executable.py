"""Compiles a function, and runs it."""

import functools
import gc
import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

from strida.compiler.control import subgraphs
from strida.compiler.fusion.loops import fuse
from strida.compiler.host_steps import HostStep, explain
from strida.compiler.ir import Function
from strida.compiler.lowering import arena
from strida.compiler.lowering.layout import ARENA, CONSTANT, COUNTER
from strida.compiler.lowering.steps import BYTE, Lowering, Problem, Step
from strida.compiler.lowering.tuning import Tuner
from strida.compiler.passes import ALL, NEEDED, run_passes
from strida.compiler.passes.direct import with_direct_convolutions
from strida.compiler.printing import as_text
from strida.core import limits, settings
from strida.core.cache import Cache
from strida.core.device import Device
from strida.core.spec import Spec, Strided
from strida.kernel.lang.calling import NO_ARRAY, Launch

# Takes a run's arrays: the inputs, the results, the arena, and on a GPU the constants.
Segment: TypeAlias = Callable[[tuple[Any, ...]], None]

REMEMBERED_STRIDES = 8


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


class CompiledFunction:
    """A function after its passes. It is lowered for the strides that its inputs have."""

    def __init__(
        self, function: Function, device: Device, optimize: bool, tune: bool, winograd: bool = True
    ) -> None:
        self.device, self.optimize, self.tune, self.winograd = device, optimize, tune, winograd
        for spec in {value.spec for node in function.nodes for value in node.outputs}:
            limits.check_array(spec)
        function = function if winograd else with_direct_convolutions(function)
        with _collector_paused():
            self.function = fuse(run_passes(function, ALL if optimize else NEEDED), optimize)
        if settings.debug_level() >= settings.DEBUG_GRAPHS:
            print(f"strida: after fusion\n{as_text(self.function)}", file=sys.stderr)
        self._executables: Cache[tuple[Any, ...], Executable] = Cache(REMEMBERED_STRIDES)

    def for_dense_inputs(self) -> "Executable":
        dense = (Strided.dense(x.spec, tuple(range(len(x.shape)))) for x in self.function.inputs)
        return self._executable(
            tuple(tuple(s * f.dtype.itemsize for s in f.strides) for f in dense)
        )

    def for_inputs(self, arrays: Sequence[Any]) -> "Executable":
        key = tuple([array.strides for array in arrays])
        return self._executables.get(key) or self._executable(key)

    def _executable(self, byte_strides: tuple[tuple[int, ...], ...]) -> "Executable":
        return self._executables.get_or_make(byte_strides, lambda: self._lowered(byte_strides))

    def _lowered(self, byte_strides: tuple[tuple[int, ...], ...]) -> "Executable":
        feeds = [
            Strided(x.shape, x.dtype, tuple(step // x.dtype.itemsize for step in strides))
            for x, strides in zip(self.function.inputs, byte_strides, strict=True)
        ]
        with _collector_paused():
            return Executable(self, feeds)

    def run(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return self.for_inputs(arrays).run(arrays)

    def is_true(self, condition: Any) -> bool:
        return bool(self.device.to_host(condition))

    def subgraphs(self, problem: Problem) -> tuple["CompiledFunction", ...]:
        functions = subgraphs(problem.attributes).values()
        return tuple(
            CompiledFunction(each, self.device, self.optimize, self.tune, self.winograd)
            for each in functions
        )


class Executable:
    """Nothing in it changes after it is made, and each run has an arena of its own."""

    def __init__(self, compiled: CompiledFunction, feeds: Sequence[Strided]) -> None:
        self.device = device = compiled.device
        self.tuner = Tuner(device, compiled.tune)
        lowered = Lowering(compiled.function, feeds, device, self.tuner.plan)
        self.steps, self._buffers = lowered.steps, lowered.buffers  # Buffers keep constants alive.
        self._results = slice(len(feeds), len(feeds) + len(lowered.results))
        own_bytes = _assign_memory(lowered, len(feeds))
        limits.check_array(Spec((own_bytes,), BYTE))
        self._allocators = [device.allocator(place.strided) for place in lowered.results]
        self._allocators += [device.arena_allocator(own_bytes)] if own_bytes else []
        self._constants = _place_constants(lowered, device, len(feeds) + len(self._allocators))

        # From here on, every place has its binding.
        self._hosts = {
            id(step): HostStep(step, device, compiled.subgraphs(step.problem))
            for step in self.steps
            if step.launches is None
        }
        self.arena_bytes = own_bytes + sum(host.arena_bytes for host in self._hosts.values())
        self._segments: list[Segment] = []
        for is_host, group in itertools.groupby(self.steps, lambda step: step.launches is None):
            steps = list(group)
            self._segments += map(self.segment_for, steps) if is_host else [self._native(steps)]
        if settings.debug_level() >= settings.DEBUG_TIMINGS:
            self._segments = [functools.partial(_timed, device, len(self.steps), self._segments)]

    @property
    def has_host_steps(self) -> bool:
        return bool(self._hosts)

    def arrays_for(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        return (*inputs, *[allocate() for allocate in self._allocators], *self._constants)

    def run(self, inputs: Sequence[Any]) -> tuple[Any, ...]:
        arrays = self.arrays_for(inputs)
        for segment in self._segments:
            segment(arrays)
        return arrays[self._results]

    def segment_for(self, step: Step) -> Segment:
        return self._hosts[id(step)] if step.launches is None else self._native([step])

    def _native(self, steps: list[Step]) -> Segment:
        owners, device = [step for step in steps for _ in step.launches or ()], self.device
        program = device.link([launch for step in steps for launch in _bound(step)])

        def segment(arrays: tuple[Any, ...]) -> None:
            if failure := program(arrays):
                explain(owners[failure.launch], device, arrays)

        return segment


def _assign_memory(lowered: Lowering, inputs: int) -> int:
    """Tell each buffer which of a run's arrays it lies in. Returns the size of the arena."""
    for position, place in enumerate(lowered.results, inputs):
        place.buffer.array = position
    inside = []
    for buffer in lowered.buffers:
        if buffer.kind in (CONSTANT, COUNTER):
            buffer.array = NO_ARRAY
        elif buffer.kind == ARENA and buffer.nbytes and buffer.first_step >= 0:
            buffer.array = inputs + len(lowered.results)
            inside.append(buffer)
    return arena.lay_out(inside)


def _place_constants(lowered: Lowering, device: Device, first_array: int) -> list[Any]:
    """On the host a constant is just an address. Elsewhere it is one of a run's arrays."""
    arrays: list[Any] = []
    for value, place in lowered.constants.items():
        assert value.data is not None
        if device.is_host:
            place.buffer.start = value.data.ctypes.data
            continue
        if device not in value.derived:
            value.derived[device] = device.from_host(value.data)
        place.buffer.array = first_array + len(arrays)
        arrays.append(value.derived[device])
    return arrays


def _bound(step: Step) -> list[Launch]:
    bindings = tuple([place.binding for place in step.places])
    launches = []
    for launch in step.launches or ():
        own = bindings
        if launch.buffers is not None:
            own = tuple([(bindings[n][0], bindings[n][1] + more) for n, more in launch.buffers])
        launches.append(launch._replace(buffers=own))
    return launches


def _timed(device: Device, steps: int, segments: list[Segment], arrays: tuple[Any, ...]) -> None:
    start = time.perf_counter()
    for segment in segments:
        segment(arrays)
    device.wait()
    elapsed = (time.perf_counter() - start) * 1e3
    print(f"strida: a program of {steps} steps ran in {elapsed:.3f} ms", file=sys.stderr)
