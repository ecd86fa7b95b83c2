"""Lowers a function for a processor that this one may not be able to stand in for."""

import functools
from collections.abc import Sequence

from strida.backends.cpu.codegen.target import Target, host
from strida.backends.cpu.cores import planning_for
from strida.backends.cpu.device import CpuDevice
from strida.compiler.ir import Function
from strida.compiler.pipeline import CompiledFunction
from strida.core.device import Run
from strida.core.errors import ModelError
from strida.kernel.lang.calling import Launch
from strida.runtime.program import HostCall, Program, walk


def lowered(function: Function, target: Target, cores: int | None, **options: bool) -> Program:
    """For dense, row-major inputs and results. The options are those of `CompiledFunction`."""
    device = _DistantCpu(fixed_target=target)
    with planning_for(cores):
        every = range(len(function.outputs))
        compiled = CompiledFunction(function, device, row_major=every, **options)
        program = compiled.lowered(compiled.dense_layout)
    on_host = {each.operation.op for each in walk(program.instructions) if type(each) is HostCall}
    if on_host:
        names = ", ".join(sorted(on_host))
        raise ModelError(f"it has host steps, which need Python: {names}")
    return program


class _DistantCpu(CpuDevice):
    """It plans for its target. All that it is given to run is the packing of constants."""

    def prepare(self, launches: Sequence[Launch]) -> None:
        """The program's own kernels are not compiled for this process."""

    def load(self, program: Program) -> Run:
        return _packing_cpu().load(program)


@functools.cache
def _packing_cpu() -> CpuDevice:
    """This processor with 128-bit vectors, which divide the panels of every target.

    A packing kernel's configuration fixes the layout that it writes, whatever it is compiled for.
    """
    narrow = tuple(name for name in host().features if not name.startswith(("avx2", "avx512")))
    return CpuDevice(fixed_target=host()._replace(features=narrow))
