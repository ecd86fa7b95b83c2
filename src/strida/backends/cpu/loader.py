"""Loads a program on the CPU: compiles its kernels, and serves the interpreter's requests."""

import ctypes
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import cast

import numpy as np

from strida.backends.cpu.codegen import compiler
from strida.backends.cpu.codegen.target import Target, host
from strida.core import limits
from strida.core.cache import Cache
from strida.core.device import Device, Run
from strida.core.dtypes import Array
from strida.core.errors import DeviceError
from strida.core.progress import tracked
from strida.kernel import cache
from strida.kernel.lang.calling import Launch, build_kernel
from strida.runtime import bytecode, cpython, host_calls
from strida.runtime.bytecode import FrameWord, HeaderWord
from strida.runtime.interpreter import Answer, Request
from strida.runtime.program import Operand, Program

REMEMBERED_KERNELS = 1024  # Beside those that a live program uses.


def load(
    program: Program, device: Device, target: Target, pool: int, free_memory: Callable[[], bool]
) -> Run:
    """`free_memory` is called when scratch space runs out, and says if it gave any back."""
    kernels = {id(each): compile_kernel(each, target) for each in tracked(program.launches())}
    constants = [cast(Array, constant).ctypes.data for constant in program.constants]
    encoded = bytecode.encode(program, constants, lambda launch: kernels[id(launch)])
    code = np.array(encoded.words, np.int64)
    serve = _Host(encoded, device, free_memory, (program.constants, list(kernels.values())))
    run = cpython.as_function(_interpreter(), code, pool, serve)
    if not encoded.counts_iterations:
        return run

    def run_within_limit(arrays: tuple[Array, ...]) -> None:
        code[HeaderWord.MOST_ITERATIONS] = min(limits.most_iterations(), 2**62)
        run(arrays)

    return cast(Run, run_within_limit)


class _Host:
    def __init__(
        self,
        encoded: bytecode.Bytecode,
        device: Device,
        free_memory: Callable[[], bool],
        referenced: object,
    ) -> None:
        """`referenced` holds all that the code has the address of, and so must stay alive."""
        self.operations, self.locations = encoded.operations, encoded.locations
        self.device, self.free_memory, self.referenced = device, free_memory, referenced

    def __call__(self, arrays: tuple[Array, ...], address: int) -> Answer:
        """Entering it runs Python's signal handlers, which is all that a poll needs."""
        frame = ctypes.cast(address, ctypes.POINTER(ctypes.c_int64))

        def view(operand: Operand) -> Array:
            slot, start = self.locations[operand.buffer]
            return _view_at(frame[slot] + start, operand, owner=(arrays, self.referenced))

        match frame[FrameWord.REQUEST]:
            case Request.COMPUTE:
                operation = self.operations[frame[FrameWord.OPERATION]]
                results = host_calls.results_of(operation, self.device, view)
                for output, result in zip(operation.outputs, results, strict=True):
                    view(output)[...] = result
            case Request.BAD_DATA:
                host_calls.explain(self.operations[frame[FrameWord.OPERATION]], self.device, view)
            case Request.TOO_MANY_ITERATIONS:
                raise limits.too_many_iterations()
            case Request.OUT_OF_MEMORY:
                if not self.free_memory():
                    raise DeviceError("out of memory for the kernel's scratch space")
                return Answer.START_AGAIN
        return Answer.GO_ON


def _view_at(buffer_address: int, operand: Operand, owner: object) -> Array:
    shape, dtype, _ = strided = operand.strided
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (buffer_address + operand.offset, False),
        "shape": shape,
        "strides": strided.byte_strides,
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


@functools.cache
def _interpreter() -> cpython.MethodDefinition:
    code = compiler.immortal(compiler.load("interpreter", host(), cpython.build))
    return compiler.immortal(cpython.method_at(code.address))


# A configuration's repr takes longer to make than a step takes to plan.
_compiled: Cache[tuple[object, ...], compiler.LoadedCode] = Cache(REMEMBERED_KERNELS)


def compile_kernel(launch: Launch, target: Target) -> compiler.LoadedCode:
    key = (launch.generator, launch.config, target)
    return _compiled.get(key) or _compiled.get_or_make(key, lambda: _compile_kernel(launch, target))


def _compile_kernel(launch: Launch, target: Target) -> compiler.LoadedCode:
    generator = launch.generator
    if generator.__closure__:
        raise TypeError(f"{generator.__qualname__} is a closure; what varies belongs in the config")
    source = cache.module_digest(generator)
    identity = f"{generator.__module__}.{generator.__qualname__} {launch.config!r} {source}"
    return compiler.load(identity, target, lambda symbol: build_kernel(symbol, target, launch))
