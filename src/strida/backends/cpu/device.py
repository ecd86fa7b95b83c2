"""The CPU as a device."""

import numbers
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from strida import ops
from strida.backends.cpu import target
from strida.backends.cpu.buffers import BufferPool
from strida.backends.cpu.kernels import PLANNERS
from strida.backends.cpu.runtime import MOST_BUFFERS, OUT_OF_MEMORY, TOO_MANY_BUFFERS
from strida.backends.cpu.threads import Program, ThreadPool
from strida.core import settings
from strida.core.device import Runner
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, DeviceError
from strida.core.spec import Strided
from strida.kernel.calling import Launch


class CpuDevice:
    name = "cpu"

    def __init__(self) -> None:
        self._buffers = BufferPool()
        self._pool = ThreadPool()
        self._threads: int | None = None

    def __repr__(self) -> str:
        return "device('cpu')"

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, or a pickle, stands for the process's own device of this name."""
        return sys.modules["strida"].device, (self.name,)

    @property
    def description(self) -> str:
        current, threads = target.current(), self.get_num_threads()
        plural = "s" if threads > 1 else ""
        return f"{current.processor}, {current.instruction_set}, {threads} thread{plural}"

    def get_num_threads(self) -> int:
        return self._threads or settings.whole_number(
            "STRIDA_NUM_THREADS", _usable_cores(), least=1
        )

    def set_num_threads(self, threads: Any) -> None:
        if isinstance(threads, bool) or not isinstance(threads, numbers.Integral) or threads < 1:
            raise ArgumentError(f"the number of threads must be 1 or more, not {threads!r}")
        self._threads = int(threads)
        self._pool.resize(self._threads)

    def has_kernel(self, operator: str) -> bool:
        return operator in PLANNERS

    def allocator(self, tensor: Strided) -> Callable[[], Array]:
        return self._buffers.allocator(tensor)

    def prepare(
        self, operator: str, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: Any
    ) -> Runner:
        program = self.program(PLANNERS[operator](target.current(), inputs, outputs, attributes))

        def run(arrays: tuple[Array, ...]) -> None:
            if status := program(arrays):
                _explain(status, operator, arrays[: len(inputs)], attributes)

        return run

    def program(self, launches: Sequence[Launch]) -> Program:
        self._pool.resize(self.get_num_threads())
        return self._pool.program(launches, target.current())


def _explain(status: int, operator: str, inputs: Sequence[Array], attributes: Any) -> None:
    if status == OUT_OF_MEMORY:
        raise DeviceError("out of memory for the kernel's scratch space")
    if status == TOO_MANY_BUFFERS:
        raise DeviceError(f"one call takes at most {MOST_BUFFERS} arrays")
    # A kernel only says that its data is at fault. The reference raises the error that says how.
    ops.get(operator).reference(inputs, attributes)
    raise DeviceError("an input changed while the kernel was reading it")


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
