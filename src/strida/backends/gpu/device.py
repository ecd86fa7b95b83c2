"""What a CUDA and an OpenCL device have in common."""

import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from strida.backends.gpu.codegen.calling import (
    WIDEST_ACCESS,
    build_kernel,
)
from strida.backends.gpu.codegen.dialects import Dialect
from strida.backends.gpu.kernels.table import KERNELS
from strida.backends.gpu.loader import CompiledKernel, LoadedProgram
from strida.backends.gpu.target import GpuTarget
from strida.core.cache import Cache
from strida.core.device import DeviceArray, Run, Template
from strida.core.dtypes import FLOAT64, Array, DType
from strida.core.errors import DeviceError
from strida.core.spec import Strided, spanned_bytes
from strida.kernel import cache
from strida.kernel.lang.calling import Launch
from strida.runtime.program import Program

REMEMBERED_NUMBERS = 256
REMEMBERED_KERNELS = 1024  # Beside those that a live program uses.
ROUGH_SPEED = 20  # Of a middling GPU, in CPU cores.


class GpuDevice(ABC):
    """All its work goes into one queue, so memory may be reused as soon as it is dropped."""

    is_host = False
    dialect: Dialect

    def __init__(self, name: str, description: str, target: GpuTarget, has_float64: bool) -> None:
        self.target = target
        self.name, self.description, self.has_float64 = name, description, has_float64
        self.uploads = self.downloads = 0
        self._kernels: Cache[Any, CompiledKernel] = Cache(REMEMBERED_KERNELS)
        self._number = functools.lru_cache(REMEMBERED_NUMBERS)(
            lambda content, queue: self.holding(content)
        )

    def __repr__(self) -> str:
        return f"device({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return sys.modules["strida"].device, (self.name,)

    # What a driver supplies

    @abstractmethod
    def _allocate(self, nbytes: int) -> Any:
        """None if there is not enough memory."""

    @abstractmethod
    def _write(self, memory: Any, offset: int, data: Array) -> None: ...

    @abstractmethod
    def holding(self, content: bytes) -> Any:
        """Memory with a launch's own numbers. It waits for nothing, and is not counted."""

    @abstractmethod
    def _read(self, memory: Any, offset: int, data: Array) -> None: ...

    @abstractmethod
    def compile(self, source: str) -> Any: ...

    @abstractmethod
    def start(self, kernel: Any, blocks: int, memories: Sequence[Any], table: bytes | None) -> None:
        """The table is the last parameter, if there is one."""

    @abstractmethod
    def wait(self) -> None: ...

    def current_queue(self) -> Hashable:
        """Queues do not wait for each other, so what one has uploaded is not for another."""
        return None

    # Memory

    def has_type(self, dtype: DType) -> bool:
        return dtype.kind != "c" and (self.has_float64 or dtype != FLOAT64)

    def require(self, dtype: DType) -> None:
        if not self.has_type(dtype):
            cure = (
                "keep it on the CPU" if dtype.kind == "c" else "convert it to float32 with astype"
            )
            raise DeviceError(f"{self.name} has no {dtype}; {cure}")

    def allocate(self, nbytes: int) -> Any:
        if (memory := self._allocate(max(nbytes, 1))) is None:
            raise DeviceError(
                f"{self.name} is out of memory: it has no room for {nbytes / 2**20:,.0f} MiB; "
                "drop tensors that are no longer needed, or work on smaller parts"
            )
        return memory

    def clear_caches(self) -> None:
        """A driver adds its own pool."""
        self._number.cache_clear()

    def allocator(self, tensor: Strided) -> Callable[[], DeviceArray]:
        self.require(tensor.dtype)
        nbytes, fields = tensor.spec.nbytes, (tensor.shape, tensor.dtype, tensor.byte_strides)
        return lambda: DeviceArray(self.allocate(nbytes), 0, *fields)

    def arena_allocator(self, nbytes: int) -> Callable[[], DeviceArray]:
        return self.allocator(Strided((nbytes,), np.dtype("uint8"), (1,)))

    def upload(self, memory: Any, offset: int, data: Array) -> None:
        if data.size:
            self._write(memory, offset, data)
            self.uploads += 1

    def download(self, memory: Any, offset: int, data: Array) -> None:
        if data.size:
            self._read(memory, offset, data)
            self.downloads += 1

    def from_host(self, array: Array) -> DeviceArray:
        self.require(array.dtype)
        strided = Strided.of(array)
        if not array.shape:
            return DeviceArray.of(self._number(array.tobytes(), self.current_queue()), 0, strided)
        data = spanned_bytes(array)
        self.upload(memory := self.allocate(data.size), 0, data)
        return DeviceArray.of(memory, -strided.span()[0], strided)

    def to_host(self, array: DeviceArray) -> Array:
        low, high = array.strided.span()
        self.download(array.memory, array.offset + low, data := np.empty(high - low, np.uint8))
        return array.strided.over(data, -low)

    def is_set(self, status: Any) -> bool:
        self._read(status, 0, word := np.empty(4, np.uint8))
        return bool(word.any())

    # Kernels

    @property
    def identity(self) -> str:
        return f"{self.description} {cache.source_digest('backends/gpu')}"

    def speed(self, chunks: int) -> float:
        return ROUGH_SPEED

    def has_kernel(self, operator: str) -> bool:
        return operator in KERNELS

    def choices(self, operator: str) -> int:
        return len(KERNELS[operator].choices) or 1

    def plan(
        self,
        operator: str,
        inputs: Sequence[Strided],
        outputs: Sequence[Strided],
        attributes: object,
        choice: int = 0,
    ) -> list[Launch] | None:
        plan, choices = KERNELS[operator]
        return plan(self.target, inputs, outputs, attributes, *choices[choice : choice + 1])

    def prepare(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            self.kernel_for(launch)

    def load(self, program: Program) -> Run:
        return self.load_symbolic(program).bound((), lambda part: part)

    def load_symbolic(self, program: Program) -> Template:
        return LoadedProgram(program, self)

    def kernel_for(self, launch: Launch) -> CompiledKernel:
        key = (launch.generator, launch.config, launch.index_type)
        return self._kernels.get_or_make(key, lambda: CompiledKernel(self, build_kernel(launch)))


def aligned_span(strided: Strided, address: int) -> tuple[int, int]:
    """An array's span, from an earlier start: kernels count on all memory starting on a vector."""
    low, high = strided.span()
    return low - (address + low) % WIDEST_ACCESS, high
