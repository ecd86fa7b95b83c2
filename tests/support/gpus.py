"""GPU devices for tests: PoCL on guarded memory, and a CUDA device that only compiles."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pyopencl as cl

from strida.backends.gpu import nvrtc
from strida.backends.gpu.device import GpuDevice, aligned_span
from strida.backends.gpu.dialects import CUDA
from strida.backends.gpu.opencl import OpenClDevice
from strida.core.device import DeviceArray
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


class Foreign:
    """A NumPy array that passes for another library's CUDA array."""

    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class ExchangingOpenCl(OpenClDevice):
    """Stands in for CUDA. PoCL's memory is the host's, so NumPy can play the other library."""

    current = staticmethod(contextlib.nullcontext)

    def _over(self, memory):
        buffer = cl.Buffer(self.queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        assert memory.ctypes.data % 16 == 0, "wide loads would fault on a GPU"
        return buffer

    def _allocate(self, nbytes):
        return self._over(np.empty(nbytes, np.uint8))

    def start(self, *arguments):
        super().start(*arguments)
        self.wait()

    def borrow(self, producer):
        array = np.from_dlpack(producer)
        strided = Strided.of(array)
        low, high = aligned_span(strided, array.ctypes.data)
        start = (array.ctypes.data + low, False)
        interface = {"version": 3, "data": start, "shape": (high - low,), "typestr": "|u1"}
        memory = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        return DeviceArray.of(self._over(memory), -low, strided), high - low

    def lend(self, array):
        return array.strided.over(array.memory.hostbuf, array.offset)

    def address_of(self, memory):
        return memory.hostbuf.ctypes.data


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

    holding = _allocate

    def _write(self, *_):
        pass

    _read = start = wait = None
