"""The CPU as a device."""

import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from strida.backends.cpu.buffers import BufferPool, trim_heap
from strida.backends.cpu.codegen import compiler, target
from strida.backends.cpu.kernels import KERNELS
from strida.backends.cpu.runtime import OUT_OF_MEMORY, STATUS_BITS
from strida.backends.cpu.threads import Linked, ThreadPool, openmp_pool
from strida.core import settings
from strida.core.device import Failure, Prepared
from strida.core.dtypes import Array, DType
from strida.core.errors import ArgumentError, DeviceError
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.ops.failures import explain_failure

_threads_of_call = ContextVar("threads_of_call", default=0)


class CpuDevice:
    name = "cpu"
    is_host = True
    uploads = downloads = 0

    def __init__(self) -> None:
        self._buffers = BufferPool()
        self._pool, self._without_workers = ThreadPool(), ThreadPool()
        self._without_workers.resize(1)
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

    @property
    def identity(self) -> str:
        return f"{target.current()} {compiler.generator_digest()}"

    def get_num_threads(self) -> int:
        chosen = _threads_of_call.get() or self._threads
        return chosen or settings.whole_number("STRIDA_NUM_THREADS", target.usable_cores(), least=1)

    @contextmanager
    def using_threads(self, threads: int) -> Iterator[None]:
        """There is one pool, so among calls that overlap in time, the latest sets its size."""
        token = _threads_of_call.set(threads)
        self._pool.resize(threads)
        try:
            yield
        finally:
            _threads_of_call.reset(token)
            self._pool.resize(self.get_num_threads())

    @contextmanager
    def using_openmp(self, library: str, threads: int) -> Iterator[None]:
        """Run on a library's threads. They spin after its own work, and would hold the cores."""
        deputy = openmp_pool(library)
        deputy.resize(threads)
        self._pool.hand_over(deputy)
        try:
            yield
        finally:
            self._pool.hand_over(None)

    def set_num_threads(self, threads: Any) -> None:
        if isinstance(threads, bool) or not isinstance(threads, numbers.Integral) or threads < 1:
            raise ArgumentError(f"the number of threads must be 1 or more, not {threads!r}")
        self._threads = int(threads)
        self._pool.resize(self._threads)

    def speed(self, chunks: int) -> float:
        return max(min(self.get_num_threads(), chunks), 1)

    def has_type(self, dtype: DType) -> bool:
        return True

    def from_host(self, array: Array) -> Array:
        return array

    def to_host(self, array: Array) -> Array:
        return array

    def wait(self) -> None:
        """A call on the CPU returns only when it is done."""

    def has_kernel(self, operator: str) -> bool:
        return operator in KERNELS

    def allocator(self, tensor: Strided) -> Callable[[], Array]:
        return self._buffers.allocator(tensor)

    def arena_allocator(self, nbytes: int) -> Callable[[], Array]:
        return self._buffers.arena_allocator(nbytes)

    def disown(self, memory: Array) -> bool:
        return self._buffers.disown(memory)

    def free_pooled_blocks(self) -> bool:
        """For when an allocation has failed. Returns whether it is worth another try."""
        return self._buffers.blocks.clear()

    def clear_caches(self) -> None:
        self._buffers.blocks.clear()
        compiler.unload_unused()
        trim_heap()

    def prepare(
        self,
        operator: str,
        inputs: Sequence[Strided],
        outputs: Sequence[Strided],
        attributes: Any,
        is_alone: bool = False,
    ) -> Prepared:
        """Do all the work that does not depend on the data, compiling included.

        With `is_alone`, it will run in the calling thread only.
        """
        launches = self.plan(operator, inputs, outputs, attributes)
        program = (
            self._without_workers.program(launches, target.current())
            if is_alone
            else self.program(launches)
        )

        def run(arrays: tuple[Array, ...]) -> None:
            status = program(arrays)
            # One operator overwrites nothing that it reads, so it can start again.
            if status == OUT_OF_MEMORY and self.free_pooled_blocks():
                status = program(arrays)
            if status:
                _failure(status)
                explain_failure(operator, arrays[: len(inputs)], attributes)

        return run

    def choices(self, operator: str) -> int:
        return len(KERNELS[operator].choices) or 1

    def plan(
        self,
        operator: str,
        inputs: Sequence[Strided],
        outputs: Sequence[Strided],
        attributes: Any,
        choice: int = 0,
    ) -> Any:
        plan, choices = KERNELS[operator]
        return plan(target.current(), inputs, outputs, attributes, *choices[choice : choice + 1])

    def link(self, launches: Sequence[Launch]) -> Callable[[tuple[Array, ...]], Failure | None]:
        program = self.program(launches)
        return lambda arrays: _failure(status) if (status := program(arrays)) else None

    def program(self, launches: Sequence[Launch]) -> Linked:
        self._pool.resize(self.get_num_threads())
        return self._pool.program(launches, target.current())


def _failure(status: int) -> Failure:
    """Raises an error itself, unless the data is at fault."""
    if status == OUT_OF_MEMORY:
        raise DeviceError("out of memory for the kernel's scratch space")
    return Failure(status >> STATUS_BITS)
