"""The thread pool, as Python sees it: it runs lists of launches on NumPy arrays."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import TypeAlias, TypeVar

import numpy as np

from strida.backends.cpu import compiler, runtime
from strida.backends.cpu.target import Target, host
from strida.core.dtypes import Array
from strida.kernel.calling import Launch, build_kernel

# Takes a tuple of arrays, and returns the first status that is not zero.
Program: TypeAlias = Callable[[tuple[Array, ...]], int]

T = TypeVar("T")

TAKES_ONE_OBJECT = 0x8  # METH_O


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_method = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


class ThreadPool:
    """Workers start when a launch first has chunks for them, and sleep when there is no work."""

    def __init__(self) -> None:
        words = _immortal(np.zeros(runtime.POOL_WORDS + runtime.CACHE_LINE, np.int64))
        self.table = words[-words.ctypes.data % (2 * runtime.CACHE_LINE) // words.itemsize :]
        for position, name in enumerate(runtime.SERVICES, runtime.PoolWord.SERVICES):
            service = getattr(ctypes.pythonapi, name)
            self.table[position] = ctypes.cast(service, ctypes.c_void_p).value or 0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def resize(self, threads: int) -> None:
        self.table[runtime.PoolWord.THREADS] = min(threads, runtime.MOST_THREADS)

    def _forget_workers(self) -> None:
        self.table[runtime.PoolWord.BUSY :] = 0

    def program(self, launches: Sequence[Launch], target: Target) -> Program:
        """Launches that run one after another on the same buffers, in one call without the GIL."""
        kernels = [compile_kernel(launch, target) for launch in launches]
        sizes_at = runtime.ProgramWord.LAUNCHES + len(launches) * runtime.LaunchWord.WORDS
        table = np.zeros(sizes_at + sum(len(kernel.size_names) for kernel in kernels), np.int64)
        words = [self.table.ctypes.data, len(launches)]
        sizes: list[int] = []
        for launch, kernel in zip(launches, kernels, strict=True):
            address = table[sizes_at + len(sizes) :].ctypes.data
            words += [
                kernel.address,
                launch.chunks,
                launch.scratch_bytes,
                address,
                launch.first_buffer,
            ]
            sizes += [launch.sizes[name] for name in kernel.size_names]
        table[:] = words + sizes
        program: Program = _new_method(ctypes.addressof(_entry()), table, None)
        return program


@functools.cache
def _entry() -> _MethodDefinition:
    code = compiler.load("thread pool", host(), runtime.build)
    return _immortal(_MethodDefinition(b"run", code.address, TAKES_ONE_OBJECT))


def _immortal(value: T) -> T:
    """For what native code may read until the process ends."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


def compile_kernel(launch: Launch, target: Target) -> compiler.Compiled:
    generator = launch.generator
    if generator.__closure__:
        raise TypeError(f"{generator.__qualname__} is a closure; what varies belongs in the form")
    source = compiler.file_digest(generator.__code__.co_filename)
    identity = f"{generator.__module__}.{generator.__qualname__} {launch.form!r} {source}"
    return compiler.load(identity, target, lambda symbol: build_kernel(symbol, target, launch))
