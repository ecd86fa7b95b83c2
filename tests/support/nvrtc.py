"""A CUDA device that only compiles."""

from strida.backends.gpu.codegen import nvrtc
from strida.backends.gpu.codegen.dialects import CUDA
from strida.backends.gpu.device import GpuDevice
from tests.support.gpus import LARGE_GPU


class CompilingCuda(GpuDevice):
    dialect = CUDA

    def __init__(self, architecture):
        super().__init__("cuda:0", architecture, LARGE_GPU, has_float64=True)
        self.logs = []

    def compile(self, source):
        binary = nvrtc.compile_source(source, self.description)
        assert binary.cubin.startswith(b"\x7fELF")
        self.logs.append(binary.log)

    def _allocate(self, nbytes):
        return object()

    holding = _allocate

    def _write(self, *_):
        pass

    _read = start = wait = None
