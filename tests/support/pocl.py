"""OpenCL devices for tests, which count on PoCL working in the host's own memory."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pyopencl as cl

from strida.backends.gpu.device import aligned_span
from strida.backends.gpu.drivers.opencl import OpenClDevice
from strida.core.device import DeviceArray
from strida.core.spec import Strided
from tests.support.gpus import LARGE_GPU
from tests.support.guarded import guarded_bytes


class GuardedOpenCl(OpenClDevice):
    """A kernel that strays past a buffer crashes. Its plans are those of a large GPU."""

    def __init__(self, name, hardware):
        super().__init__(name, hardware)
        self.target = LARGE_GPU

    def _allocate(self, nbytes):
        memory = guarded_bytes(-(-nbytes // 16) * 16, at_end=True)
        return cl.Buffer(self.queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def start(self, *arguments):
        super().start(*arguments)
        self.wait()  # The memory may be dropped next.


class Foreign:
    """A NumPy array that passes for another library's CUDA array."""

    def __init__(self, array, device_type=2):
        self.array, self.device_type = array, device_type

    def __dlpack_device__(self):
        return self.device_type, 0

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
