"""The thread pool, as Python sees it: it runs lists of launches on NumPy arrays."""

import ctypes
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from strida.backends.cpu import runtime
from strida.backends.cpu.codegen import compiler
from strida.backends.cpu.codegen.target import Target, host
from strida.core.cache import Cache
from strida.core.dtypes import Array
from strida.core.progress import tracked
from strida.core.rounding import CACHE_LINE
from strida.kernel import cache
from strida.kernel.lang.calling import Launch, build_kernel

# Takes a tuple of arrays, and returns the first status that is not zero.
Linked: TypeAlias = Callable[[tuple[Array, ...]], int]

TAKES_ONE_OBJECT = 0x8  # METH_O
# Beside those that a live plan uses.
REMEMBERED_KERNELS = 1024


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


_new_method = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object
)(("PyCFunction_NewEx", ctypes.pythonapi))


class ThreadPool:
    """Workers start when a launch first has chunks for them, and sleep when there is no work."""

    def __init__(self) -> None:
        words = compiler.immortal(np.zeros(runtime.POOL_WORDS + CACHE_LINE, np.int64))
        self.table = words[-words.ctypes.data % (2 * CACHE_LINE) // words.itemsize :]
        self.address = self.table.ctypes.data
        for position, name in enumerate(runtime.SERVICES, runtime.PoolWord.SERVICES):
            self.table[position] = _function_in(ctypes.pythonapi, name)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def resize(self, threads: int) -> None:
        self.table[runtime.PoolWord.THREADS] = min(threads, runtime.MOST_THREADS)

    def hand_over(self, deputy: "ThreadPool | None") -> None:
        """Have another pool run this one's programs, or with None take them back."""
        self.table[runtime.PoolWord.DEPUTY] = deputy.address if deputy else 0

    def _forget_workers(self) -> None:
        self.table[runtime.PoolWord.BUSY :] = self.table[runtime.PoolWord.DEPUTY] = 0

    def program(self, launches: Sequence[Launch], target: Target) -> Linked:
        """Launches that run one after another, in one call without the GIL."""
        words = [self.address, len(launches)]
        details: list[int] = []
        details_at = runtime.ProgramWord.LAUNCHES + len(launches) * runtime.LaunchWord.WORDS
        kernels = [compile_kernel(launch, target) for launch in tracked(launches)]
        for launch, kernel in zip(launches, kernels, strict=True):
            sizes_at = details_at + len(details)
            details += map(launch.sizes.__getitem__, kernel.size_names)
            count = -1 if launch.buffers is None else len(launch.buffers)
            assert count <= runtime.MOST_BUFFERS
            words += (kernel.address, launch.chunks, launch.scratch_bytes)
            words += (sizes_at, details_at + len(details), count)
            details += itertools.chain.from_iterable(launch.buffers or ())
        table = np.array(words + details, np.int64)
        rows = table[runtime.ProgramWord.LAUNCHES : details_at].reshape(
            -1, runtime.LaunchWord.WORDS
        )
        positions = rows[:, runtime.LaunchWord.SIZES : runtime.LaunchWord.BUFFERS + 1]
        positions[...] = table.ctypes.data + positions * table.itemsize
        # The last argument becomes its `__module__`, so the kernels stay loaded while it lives.
        program: Linked = _new_method(ctypes.addressof(_entry()), table, kernels)
        return program


@functools.cache
def openmp_pool(library: str) -> ThreadPool:
    """One that runs on the OpenMP threads of a loaded library, or on its own if that has none."""
    pool, functions = ThreadPool(), ctypes.CDLL(library)
    if hasattr(functions, "GOMP_parallel"):
        pool.table[runtime.PoolWord.OPENMP_RUN] = _function_in(functions, "GOMP_parallel")
        pool.table[runtime.PoolWord.OPENMP_NUMBER] = _function_in(functions, "omp_get_thread_num")
    return pool


def _function_in(library: ctypes.CDLL, name: str) -> int:
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


@functools.cache
def _entry() -> _MethodDefinition:
    code = compiler.immortal(compiler.load("thread pool", host(), runtime.build))
    return compiler.immortal(_MethodDefinition(b"run", code.address, TAKES_ONE_OBJECT))


# A form's repr takes longer to make than a step takes to plan.
_compiled: Cache[tuple[Any, ...], compiler.LoadedCode] = Cache(REMEMBERED_KERNELS)


def compile_kernel(launch: Launch, target: Target) -> compiler.LoadedCode:
    key = (launch.generator, launch.config, target)
    return _compiled.get(key) or _compiled.get_or_make(key, lambda: _compile_kernel(launch, target))


def _compile_kernel(launch: Launch, target: Target) -> compiler.LoadedCode:
    generator = launch.generator
    if generator.__closure__:
        raise TypeError(f"{generator.__qualname__} is a closure; what varies belongs in the form")
    source = cache.module_digest(generator)
    identity = f"{generator.__module__}.{generator.__qualname__} {launch.config!r} {source}"
    return compiler.load(identity, target, lambda symbol: build_kernel(symbol, target, launch))
