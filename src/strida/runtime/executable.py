"""A program that is loaded on a device, with the allocators for the memory of each run."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

from strida.core import settings
from strida.core.device import AnyArray, Device, Run
from strida.runtime.program import HostCall, Program, walk

Allocator: TypeAlias = Callable[[], AnyArray]


class Executable:
    """Nothing in it changes, and each run has an arena of its own, so threads may share it."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device = program, device
        allocators = [device.allocator(result) for result in program.results]
        new_arena = device.arena_allocator(program.arena_bytes) if program.arena_bytes else None
        self._prepare(device.load(program), program, allocators, new_arena)

    def _prepare(
        self, run: Run, program: Program, allocators: list[Allocator], new_arena: Allocator | None
    ) -> None:
        if settings.debug_level() >= settings.DEBUG_TIMINGS:
            run = functools.partial(_timed, program, self.device, run)
        self._run, self.allocators = run, allocators
        self._results = slice(len(program.inputs), len(program.inputs) + len(allocators))
        # It takes the inputs and then the results, which have the strides that the program says.
        self.run_into: Run = run
        self._all_allocators = allocators
        if new_arena is not None:
            self.run_into = lambda arrays: run((*arrays, new_arena()))
            self._all_allocators = [*allocators, new_arena]

    @property
    def has_host_calls(self) -> bool:
        return any(type(each) is HostCall for each in walk(self.program.instructions))

    def arguments_for(self, inputs: Sequence[AnyArray]) -> tuple[AnyArray, ...]:
        return (*inputs, *[allocate() for allocate in self._all_allocators])

    def run(self, inputs: Sequence[AnyArray]) -> tuple[AnyArray, ...]:
        arrays = self.arguments_for(inputs)
        self._run(arrays)
        return arrays[self._results]


def _timed(program: Program, device: Device, run: Run, arrays: tuple[AnyArray, ...]) -> None:
    start = time.perf_counter()
    run(arrays)
    device.wait()
    elapsed, steps = (time.perf_counter() - start) * 1e3, program.instructions
    name = steps[0].operation.op if len(steps) == 1 else f"a program of {len(steps)} steps"
    print(f"strida: {name} ran in {elapsed:.3f} ms", file=sys.stderr)
