"""Compiles CUDA C, which needs no GPU.

CuPy's own `RawKernel` always flushes subnormal floats to zero, which would change ties and sums.
"""

import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from cuda.bindings import nvrtc

from strida.core.errors import DeviceError
from strida.kernel import cache

# The printer asks for each fused multiply-add itself, so results match the CPU's.
EXACT = ("--fmad=false", "--ftz=false", "--prec-div=true", "--prec-sqrt=true")
OPTIONS = (*EXACT, "--ptxas-options=-v")  # The log then reports spills.


class Binary(NamedTuple):
    cubin: bytes
    log: str


def compile_source(source: str, architecture: str) -> Binary:
    """Compile for an architecture such as "sm_90".

    With two blocks on a multiprocessor, one computes while the other waits at a barrier. A kernel
    that would spill with half of the registers gets them all instead.
    """
    binary = _compiled(source, architecture, "-DRESIDENT_BLOCKS=2")
    if re.search(r"[1-9]\d* bytes spill", binary.log):
        return _compiled(source, architecture, "-DRESIDENT_BLOCKS=1")
    return binary


def _compiled(source: str, architecture: str, *more_options: str) -> Binary:
    options = [o.encode() for o in (f"--gpu-architecture={architecture}", *OPTIONS, *more_options)]
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"strida.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _fetched(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
        text = log.rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise DeviceError(f"NVRTC cannot compile a kernel for {architecture}: {text}")
        return Binary(_fetched(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), text)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cubin_for(source: str, architecture: str) -> bytes:
    """The compiled kernel, from the disk cache if it is there."""
    key = hashlib.sha256(f"{version()} {architecture} {OPTIONS} {source}".encode()).hexdigest()
    if (cubin := cache.read(key)) is None:
        cache.write(key, cubin := compile_source(source, architecture).cubin)
    return cubin


def version() -> tuple[int, ...]:
    return tuple(nvrtc.nvrtcVersion()[1:])


def architectures() -> list[str]:
    return [f"sm_{number}" for number in _checked(nvrtc.nvrtcGetSupportedArchs())]


def _fetched(
    program: object,
    get_size: Callable[..., tuple[object, ...]],
    get_content: Callable[..., tuple[object, ...]],
) -> bytes:
    content = bytearray(_checked(get_size(program)))
    _checked(get_content(program, content))
    return bytes(content)


def _checked(answer: tuple[Any, ...]) -> Any:
    if answer[0] != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise DeviceError(f"NVRTC failed: {answer[0].name}")
    return answer[-1]
