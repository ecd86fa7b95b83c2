"""The thread pool, as Python sees it: it runs lists of launches on NumPy arrays."""

import ctypes
import functools
import os
from collections.abc import Sequence

import numpy as np

from strida.backends.cpu import compiler, runtime
from strida.backends.cpu.target import Target, host
from strida.core.dtypes import Array
from strida.kernel.calling import Launch, build_kernel

_ENTRY = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.py_object)


class ThreadPool:
    """Workers start when a launch first has chunks for them, and sleep when there is no work."""

    def __init__(self) -> None:
        words = (ctypes.c_int64 * (runtime.POOL_WORDS + runtime.CACHE_LINE))()
        # Workers may read the table until the process ends, so it is never freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(words))
        start = -ctypes.addressof(words) % (2 * runtime.CACHE_LINE) // 8
        self.table = np.frombuffer(words, np.int64)[start:]
        for position, name in enumerate(runtime.SERVICES, runtime.Pool.SERVICES):
            service = getattr(ctypes.pythonapi, name)
            self.table[position] = ctypes.cast(service, ctypes.c_void_p).value
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_workers)

    def resize(self, threads: int) -> None:
        self.table[runtime.Pool.THREADS] = min(threads, runtime.MOST_THREADS)

    def _forget_workers(self) -> None:
        self.table[runtime.Pool.BUSY :] = 0


class Program:
    """Launches that run one after another on the same buffers, in one call without the GIL."""

    def __init__(self, pool: ThreadPool, launches: Sequence[Launch], target: Target) -> None:
        words = [pool.table.ctypes.data, len(launches)]
        self._tables: list[Array] = []
        for launch in launches:
            kernel = compile_kernel(launch, target)
            sizes = self._keep([launch.sizes[name] for name in kernel.size_names])
            words += [kernel.address, launch.chunks, launch.scratch_bytes, sizes, 0]
        entry = _ENTRY(compiler.load("thread pool", host(), runtime.build).address)
        # Takes a tuple of arrays and returns a status.
        self.run = functools.partial(entry, ctypes.c_void_p(self._keep(words)))

    def _keep(self, words: list[int]) -> int:
        self._tables.append(np.array(words, np.int64))
        return self._tables[-1].ctypes.data


def compile_kernel(launch: Launch, target: Target) -> compiler.Compiled:
    generator, form = launch.generator, launch.form
    identity = f"{generator.__module__}.{generator.__name__} {form!r}"
    return compiler.load(identity, target, lambda symbol: build_kernel(symbol, target, launch))
