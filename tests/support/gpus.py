"""GPU devices for tests: PoCL on guarded memory, and a CUDA device that only compiles."""

import numpy as np
import pyopencl as cl

from strida.backends.gpu import nvrtc
from strida.backends.gpu.device import GpuDevice
from strida.backends.gpu.dialects import CUDA
from strida.backends.gpu.opencl import OpenClDevice
from strida.core.spec import Strided, spanned_bytes
from tests.support.guarded import guarded_bytes


class GuardedOpenCl(OpenClDevice):
    """PoCL works in the host's own memory, so a kernel that strays past a buffer crashes."""

    def _allocate(self, nbytes):
        memory = guarded_bytes(-(-nbytes // 16) * 16, at_end=True)
        return cl.Buffer(self.queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def start(self, *arguments):
        super().start(*arguments)
        self.wait()  # The memory may be dropped next.


def guarded_if_possible(gpu):
    is_pocl = "Portable Computing Language" in gpu.description
    return GuardedOpenCl(gpu.name, gpu.hardware) if is_pocl else gpu


def run_on(gpu, problem):
    """The whole memory of each output goes there and back, so that stray writes show."""
    launches = gpu.plan(problem.operator, *problem.strided(), problem.attributes)
    workspace = np.empty(launches[0].workspace_bytes + 1, np.uint8)
    arrays = tuple(map(gpu.from_host, (*problem.inputs, *problem.outputs, workspace)))
    assert gpu.link(launches)(arrays) is None
    for output, array in zip(problem.outputs, arrays[len(problem.inputs) :], strict=False):
        gpu.download(
            array.memory, array.offset + Strided.of(output).span()[0], spanned_bytes(output)
        )


class CompilingCuda(GpuDevice):
    dialect = CUDA

    def __init__(self, architecture):
        super().__init__("cuda:0", architecture, has_float64=True)
        self.logs = []

    def compile(self, source):
        binary = nvrtc.compile_source(source, self.description, "--ptxas-options=-v")
        assert binary.cubin.startswith(b"\x7fELF")
        self.logs.append(binary.log)

    def _allocate(self, nbytes):
        return object()

    def _write(self, *_):
        pass

    _read = start = wait = None
