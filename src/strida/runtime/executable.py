"""A program that is loaded on a device, with the allocators for the memory of each run."""

import functools
import sys
import time
from collections.abc import Sequence

from strida.core import settings
from strida.core.device import AnyArray, Device, Run
from strida.runtime.program import HostCall, Program, walk


class Executable:
    """Nothing in it changes, and each run has an arena of its own, so threads may share it."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device = program, device
        self.allocators = [device.allocator(result) for result in program.results]
        self._results = slice(len(program.inputs), len(program.inputs) + len(program.results))
        self._run = device.load(program)
        if settings.debug_level() >= settings.DEBUG_TIMINGS:
            self._run = functools.partial(_timed, program, device, self._run)
        # It takes the inputs and then the results, which have the strides that the program says.
        self.run_into: Run = self._run
        self._all_allocators = self.allocators
        if program.arena_bytes:
            run, new_arena = self._run, device.arena_allocator(program.arena_bytes)
            self.run_into = lambda arrays: run((*arrays, new_arena()))
            self._all_allocators = [*self.allocators, new_arena]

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
