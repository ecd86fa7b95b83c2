"""CUDA devices, through CuPy. All work goes to CuPy's current stream."""

import threading
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

import cupy
import numpy as np

from strida.backends.gpu.codegen import nvrtc
from strida.backends.gpu.codegen.dialects import CUDA, KERNEL_NAME, THREADS
from strida.backends.gpu.device import GpuDevice, aligned_span
from strida.backends.gpu.target import GpuTarget
from strida.core.device import DeviceArray
from strida.core.dtypes import Array
from strida.core.errors import DeviceError
from strida.core.spec import Strided

DRIVER_ERRORS = (cupy.cuda.runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)


def find() -> list[GpuDevice]:
    try:
        count = cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise DeviceError(
            f"no GPU answers ({error}); it needs an NVIDIA GPU, and a driver for CUDA 13, or for "
            "CUDA 12 with the extra cuda12"
        ) from None
    try:
        nvrtc.version()
    except RuntimeError as error:
        raise DeviceError(f"NVRTC is missing ({error}); pip install 'strida[cuda]'") from None
    devices = [CudaDevice(number) for number in range(count)]
    usable: list[GpuDevice] = [gpu for gpu in devices if gpu.architecture in nvrtc.architectures()]
    if devices and not usable:
        raise DeviceError(
            f"NVRTC {nvrtc.version()[0]} cannot compile for {devices[0].description}; for a GPU "
            "before sm_75, pip install 'strida[cuda12]', and for a newer one upgrade NVRTC"
        )
    return usable


class CudaDevice(GpuDevice):
    """Its memory is CuPy arrays of bytes, from CuPy's pool."""

    dialect = CUDA

    def __init__(self, number: int) -> None:
        facts = cupy.cuda.runtime.getDeviceProperties(number)
        self.number, self.architecture = number, f"sm_{facts['major']}{facts['minor']}"
        gib = facts["totalGlobalMem"] / 2**30
        description = f"{facts['name'].decode()}, {self.architecture}, {gib:.0f} GiB"
        target = GpuTarget(facts["multiProcessorCount"])
        super().__init__(f"cuda:{number}", description, target, has_float64=True)
        self._has_allocated = False

    @contextmanager
    def current(self) -> Iterator[None]:
        try:
            with cupy.cuda.Device(self.number):
                yield
        except DRIVER_ERRORS as error:
            raise DeviceError(f"the driver of {self.name} failed: {error}") from None

    def current_queue(self) -> Hashable:
        # The cache keeps the stream alive. The per-thread default stream has one handle for all.
        return cupy.cuda.get_current_stream(self.number), threading.get_ident()

    def _allocate(self, nbytes: int) -> "cupy.ndarray | None":
        self._has_allocated = True
        try:
            with self.current():
                return cupy.ndarray((nbytes,), np.uint8)
        except (cupy.cuda.memory.OutOfMemoryError, OverflowError):
            return None

    def clear_caches(self) -> None:
        super().clear_caches()
        if self._has_allocated:  # Or else this would take a context on every GPU.
            with self.current():
                cupy.get_default_memory_pool().free_all_blocks()

    def _write(self, memory: cupy.ndarray, offset: int, data: Array) -> None:
        with self.current():
            memory[offset : offset + data.size].set(data)
            # From pinned memory the copy would still be under way, and the caller may change it.
            cupy.cuda.get_current_stream().synchronize()

    def holding(self, content: bytes) -> cupy.ndarray:
        memory = self.allocate(len(content))
        with self.current():
            memory.set(np.frombuffer(content, np.uint8))  # The driver stages pageable memory.
        return memory

    def _read(self, memory: cupy.ndarray, offset: int, data: Array) -> None:
        with self.current():
            memory[offset : offset + data.size].get(out=data)

    def compile(self, source: str) -> "cupy.cuda.Function":
        with self.current():
            module = cupy.cuda.Module()
            module.load(nvrtc.cubin_for(source, self.architecture))
            return module.get_function(KERNEL_NAME)

    def start(
        self,
        kernel: "cupy.cuda.Function",
        blocks: int,
        memories: Sequence[cupy.ndarray],
        table: bytes | None,
    ) -> None:
        # CuPy passes a NumPy array of one element by value.
        arguments = (*memories, np.frombuffer(table, f"V{len(table)}")) if table else memories
        with self.current():
            kernel((blocks,), (THREADS,), tuple(arguments))

    def wait(self) -> None:
        with self.current():
            cupy.cuda.get_current_stream().synchronize()

    def lend(self, array: DeviceArray) -> cupy.ndarray:
        """A CuPy array over the same memory. Its DLPack export makes the consumer wait for us."""
        with self.current():
            pointer = array.memory.data + array.offset
            return cupy.ndarray(array.shape, array.dtype, memptr=pointer, strides=array.strides)

    def borrow(self, producer: object) -> tuple[DeviceArray, int]:
        """CuPy hands the producer the current stream, which then waits for the producer's work."""
        with self.current():
            array = cupy.from_dlpack(producer)
            if array.device.id != self.number:  # Managed memory may name no GPU in particular.
                raise DeviceError(f"this memory belongs to cuda:{array.device.id}, not {self.name}")
            strided = Strided.of(array)
            low, high = aligned_span(strided, array.data.ptr)
            memory = cupy.ndarray((high - low,), np.uint8, memptr=array.data + low)
        return DeviceArray.of(memory, -low, strided), high - low

    def address_of(self, memory: cupy.ndarray) -> int:
        return int(memory.data.ptr)
