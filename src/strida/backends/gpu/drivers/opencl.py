"""OpenCL devices, through pyopencl."""

import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import pyopencl as cl
from pyopencl import tools

from strida.backends.block_pool import BlockPool, fitting_sizes
from strida.backends.gpu.codegen.dialects import KERNEL_NAME, OPENCL, THREADS
from strida.backends.gpu.device import GpuDevice
from strida.backends.gpu.target import GpuTarget
from strida.core.dtypes import Array
from strida.core.errors import DeviceError

INSTALL_A_DRIVER = "install your GPU's OpenCL driver, or PoCL for the CPU (pocl-opencl-icd in apt)"
# pyopencl's pool is quicker, but keeps every size that it ever had, so it gets only small blocks.
SMALLEST_LARGE_BLOCK = 2**20
SLACK = 1.5  # How many times too large a block may be.


class _Buffer(cl.Buffer):  # type: ignore[misc]
    """Unlike pyopencl's own class, it takes weak references."""


def find() -> list[GpuDevice]:
    try:
        found = [hardware for platform in cl.get_platforms() for hardware in platform.get_devices()]
    except cl.Error as error:
        raise DeviceError(f"no driver answers ({error}); {INSTALL_A_DRIVER}") from None
    usable = [hardware for hardware in found if hardware.max_work_group_size >= THREADS]
    if not usable:
        raise DeviceError(f"no device runs work-groups of {THREADS} threads; {INSTALL_A_DRIVER}")
    return [OpenClDevice(f"opencl:{n}", hardware) for n, hardware in enumerate(usable)]


class OpenClDevice(GpuDevice):
    dialect = OPENCL

    def __init__(self, name: str, hardware: cl.Device) -> None:
        gib = hardware.global_mem_size / 2**30
        description = f"{hardware.name.strip()}, {hardware.platform.name.strip()}, {gib:.0f} GiB"
        has_float64 = "cl_khr_fp64" in hardware.extensions.split()
        super().__init__(name, description, GpuTarget(hardware.max_compute_units), has_float64)
        self.hardware = hardware
        self._queue: cl.CommandQueue | None = None
        self._large_blocks = BlockPool(self._new_large_block)
        self._user = self._large_blocks.new_user()
        # A kernel's arguments are set in one call and used in the next.
        self._launching = threading.Lock()

    @property
    def queue(self) -> cl.CommandQueue:
        """The command queue. It is made on first use, so that listing devices takes no context."""
        if self._queue is None:
            with self._launching, self._reporting():
                if self._queue is None:
                    queue = cl.CommandQueue(cl.Context([self.hardware]))
                    # This allocator makes the driver claim the memory now, not at its first use.
                    self._small_blocks = tools.MemoryPool(tools.ImmediateAllocator(queue))
                    self._queue = queue
        return self._queue

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except cl.Error as error:
            raise DeviceError(f"the driver of {self.name} failed: {error}") from None

    def _allocate(self, nbytes: int) -> "cl.MemoryObjectHolder | None":
        if self.queue and nbytes > self.hardware.max_mem_alloc_size:
            return None
        memory = self._pooled(nbytes)
        if memory is None:
            self._free_pooled_blocks()
            memory = self._pooled(nbytes)
        return memory

    def _pooled(self, nbytes: int) -> "cl.MemoryObjectHolder | None":
        try:
            if nbytes < SMALLEST_LARGE_BLOCK:
                return self._small_blocks.allocate(nbytes)
            return self._large_blocks.take(fitting_sizes(nbytes, SLACK), self._user)
        except (cl.Error, MemoryError):
            return None

    def _new_large_block(self, size: int) -> cl.Buffer:
        # A request that fits may have been rounded up past the limit.
        size = min(size, self.hardware.max_mem_alloc_size)
        memory = _Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
        # The driver must claim the memory now, while a failure can still be reported cleanly.
        unwritten = cl.mem_migration_flags.CONTENT_UNDEFINED
        cl.enqueue_migrate_mem_objects(self.queue, [memory], unwritten)
        return memory

    def _free_pooled_blocks(self) -> None:
        self._large_blocks.clear()
        self._small_blocks.free_held()
        self.wait()  # The driver keeps what the queued kernels still use.

    def clear_caches(self) -> None:
        super().clear_caches()
        if self._queue is not None:
            self._free_pooled_blocks()

    def _write(self, memory: cl.MemoryObjectHolder, offset: int, data: Array) -> None:
        with self._reporting():
            cl.enqueue_copy(self.queue, memory, data, dst_offset=offset, is_blocking=True)

    def holding(self, content: bytes) -> cl.Buffer:
        with self._reporting():
            return cl.Buffer(self.queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=content)

    def _read(self, memory: cl.MemoryObjectHolder, offset: int, data: Array) -> None:
        with self._reporting():
            cl.enqueue_copy(self.queue, data, memory, src_offset=offset, is_blocking=True)

    def compile(self, source: str) -> cl.Kernel:
        is_exact = (
            self.hardware.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        )
        options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(is_exact)]
        with (
            self._reporting(),
            warnings.catch_warnings(action="ignore", category=cl.CompilerWarning),
        ):
            return cl.Kernel(cl.Program(self.queue.context, source).build(options), KERNEL_NAME)

    def start(
        self,
        kernel: cl.Kernel,
        blocks: int,
        memories: Sequence[cl.MemoryObjectHolder],
        table: bytes | None,
    ) -> None:
        queue = self.queue
        with self._launching, self._reporting():
            for position, argument in enumerate([*memories, table] if table else memories):
                kernel.set_arg(position, argument)
            cl.enqueue_nd_range_kernel(queue, kernel, (blocks * THREADS,), (THREADS,))

    def wait(self) -> None:
        with self._reporting():
            self.queue.finish()
