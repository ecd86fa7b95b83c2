"""GPU devices for tests: PoCL on guarded memory, and a CUDA device that only compiles."""

import contextlib
import functools
from types import SimpleNamespace

import numpy as np
import pyopencl as cl

import strida as sd
from strida.backends.gpu.codegen import nvrtc
from strida.backends.gpu.codegen.dialects import CUDA
from strida.backends.gpu.device import GpuDevice, aligned_span
from strida.backends.gpu.drivers.opencl import OpenClDevice
from strida.core.device import DeviceArray
from strida.core.spec import Strided, spanned_bytes
from strida.runtime.program import Program
from tests.support.graphs import run_compiled, traced
from tests.support.guarded import guarded_bytes


class GuardedOpenCl(OpenClDevice):
    """PoCL works in the host's own memory, so a kernel that strays past a buffer crashes."""

    def _allocate(self, nbytes):
        memory = guarded_bytes(-(-nbytes // 16) * 16, at_end=True)
        return cl.Buffer(self.queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory)

    def start(self, *arguments):
        super().start(*arguments)
        self.wait()  # The memory may be dropped next.


@functools.cache  # PoCL loads its whole library again for each new context.
def guarded_if_possible(gpu):
    is_pocl = "Portable Computing Language" in gpu.description
    return GuardedOpenCl(gpu.name, gpu.hardware) if is_pocl else gpu


def run_on(gpu, problem):
    """The whole memory of each output goes there and back, so that stray writes show."""
    launches = gpu.plan(problem.operator, *problem.strided(), problem.attributes)
    workspace = np.empty(launches[0].workspace_bytes + 1, np.uint8)
    arrays = tuple(map(gpu.from_host, (*problem.inputs, *problem.outputs, workspace)))
    gpu.load(Program.of_launches(launches, [array.strided for array in arrays]))(arrays)
    for output, array in zip(problem.outputs, arrays[len(problem.inputs) :], strict=False):
        gpu.download(
            array.memory, array.offset + Strided.of(output).span()[0], spanned_bytes(output)
        )


def merged(results, which):
    """For each type, an array that has the elements of result n where `which` is n.

    A GPU's compiler spends most of its time on its own headers, so few kernels make quick tests.
    `results` should be lazy: each is then recorded beside its reader, and fuses with it.
    """
    by_type = {}
    for n, result in enumerate(results):
        by_type[result.dtype] = sd.where(which == n, result, by_type.get(result.dtype, result))
    return list(by_type.values())


def run_merged(f, *vectors, device):
    """The elementwise results that `f` yields, computed by a few kernels."""
    types = [output.dtype for output in traced(lambda *xs: list(f(*xs)), *vectors).outputs]
    which = np.indices((len(types), len(vectors[0])), np.int32)[0]
    rows = [np.tile(vector, (len(types), 1)) for vector in vectors]
    tables = run_compiled(lambda which, *xs: merged(f(*xs), which), which, *rows, device=device)
    by_type = {table.dtype: table for table in tables}
    return [by_type[dtype][n] for n, dtype in enumerate(types)]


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
