"""Loads a program on a GPU: compiles its kernels, and gives their launches their numbers."""

import struct
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from strida.backends.gpu.codegen.calling import STATUS, BuiltKernel, size_in_table
from strida.backends.gpu.codegen.printer import print_kernel, table_length
from strida.backends.gpu.interpreter import BoundProgram
from strida.core import settings
from strida.core.device import DeviceArray, Run
from strida.core.dims import Dim, has_dims
from strida.core.dims.substitution import distinct, expressions_in, mapped
from strida.core.errors import DeviceError
from strida.core.progress import tracked
from strida.kernel.lang.calling import Launch
from strida.runtime.program import Program

if TYPE_CHECKING:
    from strida.backends.gpu.device import GpuDevice

MOST_BLOCKS = 2**31 - 1  # CUDA's limit along x.


class LoadedProgram:
    """It is a `Template`. New shapes bind only those launches again that have a symbolic size."""

    def __init__(self, program: Program, device: "GpuDevice") -> None:
        self._program, self._device = program, device
        self.allocator, self.arena_allocator = device.allocator, device.arena_allocator
        self._fixed: dict[int, BoundKernel] = {}
        self._symbolic: dict[int, tuple[CompiledKernel, _Numbers]] = {}
        for launch in tracked(program.launches()):
            kernel = device.kernel_for(launch)
            if has_dims(numbers := _Numbers.of(launch, kernel.built)):
                self._symbolic[id(launch)] = kernel, numbers
            else:
                self._fixed[id(launch)] = BoundKernel(kernel, numbers)
        every = [numbers for _, numbers in self._symbolic.values()]
        self.sizes: list[Any] = distinct(expressions_in(every))

    def bound(self, values: Sequence[int], concrete: Callable[[Any], Any]) -> Run:
        known = {size.number: value for size, value in zip(self.sizes, values, strict=True)}

        def evaluated(x: object) -> object:
            return known[x.number] if type(x) is Dim else x

        kernels = self._fixed | {
            key: BoundKernel(kernel, mapped(numbers, evaluated))
            for key, (kernel, numbers) in self._symbolic.items()
        }
        return BoundProgram(self._program, self._device, kernels, concrete)


class _Numbers(NamedTuple):
    """All of a launch that may be symbolic, in the order of its kernel's parameters."""

    blocks: int
    sizes: tuple[int, ...]
    bindings: tuple[tuple[int, int], ...]  # A buffer of the program, and an offset in bytes.

    @classmethod
    def of(cls, launch: Launch, built: BuiltKernel) -> "_Numbers":
        assert launch.buffers is not None
        sizes = tuple([launch.sizes[name.partition("/")[0]] for name in built.size_names])
        bindings = tuple([(n, 0) if n == STATUS else launch.buffers[n] for n in built.buffers])
        return cls(launch.chunks, sizes, bindings)


class _Variant(NamedTuple):
    compiled: Any
    has_table_in_memory: bool


class CompiledKernel:
    """It is compiled a second time if it meets an array that does not start on a whole vector."""

    def __init__(self, device: "GpuDevice", built: BuiltKernel) -> None:
        self.device, self.built, self.may_fail = device, built, STATUS in built.buffers
        self.pack_offsets = struct.Struct(f"{len(built.buffers)}q").pack
        self.alignments = [(built.buffers.index(n), size) for n, size in built.alignments.items()]
        self._variants = {True: self._compile(True)}

    def variant(self, is_aligned: bool) -> _Variant:
        if is_aligned not in self._variants:
            self._variants[is_aligned] = self._compile(is_aligned)
        return self._variants[is_aligned]

    def _compile(self, is_aligned: bool) -> _Variant:
        device, level = self.device, settings.debug_level()
        source, start = print_kernel(self.built, device.dialect, is_aligned), time.perf_counter()
        if source.uses_float64 and not device.has_float64:
            raise DeviceError(
                f"this computes in float64, which {device.name} lacks; "
                "use float32 values, or the CPU"
            )
        if level >= settings.DEBUG_SOURCE:
            print(source.text, file=sys.stderr)
        compiled = device.compile(source.text)
        if level >= settings.DEBUG_TIMINGS:
            elapsed = (time.perf_counter() - start) * 1e3
            print(f"strida: compiled in {elapsed:.0f} ms for {device.name}", file=sys.stderr)
        return _Variant(compiled, source.has_table_in_memory)

    def table_of(self, sizes: Sequence[int]) -> bytes:
        names = self.built.size_names
        table = np.zeros(table_length(len(names)), f"i{self.built.module.index_type.bytes}")
        table[: len(names)] = list(map(size_in_table, names, sizes))
        return table.tobytes()


class BoundKernel:
    """A kernel with one launch's sizes, and the places of its buffers among the program's."""

    def __init__(self, kernel: CompiledKernel, numbers: _Numbers) -> None:
        self.kernel, (self.blocks, sizes, self.bindings) = kernel, numbers
        if self.blocks > MOST_BLOCKS:
            raise DeviceError(
                f"{self.blocks} blocks are too many for {kernel.device.name}; split the work"
            )
        # A launch with no blocks is meant for other shapes, so its sizes mean nothing.
        self.sizes = kernel.table_of(sizes) if self.blocks else b""
        self.may_fail = kernel.may_fail and self.blocks > 0

    def start(self, arrays: Sequence[DeviceArray]) -> None:
        if not self.blocks:
            return
        kernel, device = self.kernel, self.kernel.device
        memories = [arrays[n].memory for n, _ in self.bindings]
        offsets = [arrays[n].offset + more for n, more in self.bindings]
        is_aligned = not any(offsets[n] % size for n, size in kernel.alignments)
        compiled, has_table_in_memory = kernel.variant(is_aligned)
        table = kernel.pack_offsets(*offsets) + self.sizes
        if has_table_in_memory:
            device.start(compiled, self.blocks, [*memories, device.holding(table)], None)
        else:
            device.start(compiled, self.blocks, memories, table)
