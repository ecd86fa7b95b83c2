"""Running small kernels and fresh interpreters."""

import ctypes
import os
import subprocess
import sys
import textwrap
import uuid

import numpy as np

import strida as sd
from strida.backends.cpu.codegen import target
from strida.backends.cpu.loader import compile_kernels
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.types import Type
from tests.support.guarded import guarded_bytes


def _lesser(name):
    try:
        return None if name == target.host().processor else target.named(name)
    except sd.DeviceError:
        return None


# The host, and each lesser instruction set that it can run.
TARGETS = [target.host(), *filter(None, map(_lesser, ["skylake-avx512", "haswell"]))]


def _with_portable_dot(own):
    """It plans as VNNI does, whose arithmetic it has. AVX2 implies the feature that it drops."""
    dropped = ("avx512vnni", "avxvnni", "ssse3")
    return own._replace(features=tuple(name for name in own.features if name not in dropped))


class _Wide(target.Target):
    """The tiles of AVX-512 on any host, since LLVM splits vectors that are too wide."""

    vector_bits = 512


# Also each way to multiply bytes that the host can run.
DOT_TARGETS = [*TARGETS, *filter(None, map(_lesser, ["alderlake", "nehalem"]))]
DOT_TARGETS += [_with_portable_dot(target.host())] if target.host().is_x86 else []
if target.host().is_x86 and target.host().vector_bits == 256:
    DOT_TARGETS.append(_Wide(DOT_TARGETS[-1].triple, "haswell", DOT_TARGETS[-1].features))


def dot_name(own):
    return f"{own.processor}-{own.dot_instruction}"


def _generate(_target, config, arguments, chunk):
    _, body, types = config
    body(arguments, chunk, *(arguments.buffer(n, type) for n, type in enumerate(types)))


def launch_of(body, arrays, chunks=1, scratch_bytes=0):
    """`body(arguments, chunk, *pointers)` as a kernel that no cache has seen."""
    config = (uuid.uuid4(), body, tuple(Type.of(array.dtype) for array in arrays))
    return Launch(_generate, config, {}, chunks, scratch_bytes)


def run(body, *arrays):
    """Run `body(*pointers)` once, and return its status."""
    launch = launch_of(lambda _arguments, _chunk, *pointers: body(*pointers), arrays)
    (kernel,), word = compile_kernels([launch], target.host(), 1), ctypes.c_int64
    buffers = (word * len(arrays))(*(array.ctypes.data for array in arrays))
    arguments = (word * 3)(0, 0, ctypes.addressof(buffers))
    return ctypes.CFUNCTYPE(word, word, word, word)(kernel.address)(
        ctypes.addressof(arguments), 0, 1
    )


def run_with_guarded_scratch(launch, arrays, own, at_end):
    """All the chunks in this thread. A stray access past that end of scratch memory crashes."""
    (kernel,), word = compile_kernels([launch], own, 1), ctypes.c_int64
    scratch = guarded_bytes(launch.scratch_bytes, at_end)
    sizes = np.array([launch.sizes[name] for name in kernel.size_names], np.int64)
    buffers = np.array([array.ctypes.data for array in arrays], np.int64)
    arguments = np.array([each.ctypes.data for each in (scratch, sizes, buffers)], np.int64)
    call = ctypes.CFUNCTYPE(word, word, word, word)(kernel.address)
    assert call(arguments.ctypes.data, 0, launch.chunks) == 0


def python(source, **environment):
    """Run a script that has `np` and `sd`, and return its completed process."""
    script = "import numpy as np, strida as sd\n" + textwrap.dedent(source)
    settings = os.environ | {name: str(value) for name, value in environment.items()}
    done = subprocess.run(
        [sys.executable, "-c", script], env=settings, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done
