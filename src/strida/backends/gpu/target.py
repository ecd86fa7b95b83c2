"""What planners know of a GPU."""

from typing import NamedTuple

from strida.backends.gpu.codegen.dialects import THREADS

# Enough to hide the latency of memory, and no more than any multiprocessor keeps in flight.
THREADS_PER_MULTIPROCESSOR = 1024


class GpuTarget(NamedTuple):
    """Planners cut work finer until it occupies this much hardware.

    Shared memory is not described, since no kernel takes more than the 32 KiB that all GPUs have.
    """

    multiprocessors: int  # OpenCL calls them compute units.

    @property
    def wanted_threads(self) -> int:
        return self.multiprocessors * THREADS_PER_MULTIPROCESSOR

    @property
    def wanted_blocks(self) -> int:
        return self.wanted_threads // THREADS
