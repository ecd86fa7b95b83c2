"""Runs a program on a GPU. Python walks the instructions, and the data stays on the device."""

import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, assert_never, cast

import numpy as np

from strida.core import limits
from strida.core.device import AnyArray, DeviceArray
from strida.core.errors import DeviceError
from strida.runtime import host_calls, stopping
from strida.runtime.program import (
    Block,
    Branch,
    HostCall,
    KernelCall,
    Loop,
    Operand,
    Operation,
    Program,
    Test,
)

if TYPE_CHECKING:
    from strida.backends.gpu.device import GpuDevice
    from strida.backends.gpu.loader import BoundKernel


class _FaultError(Exception):
    """Some kernel since the start of the run has found its data at fault."""


class BoundProgram:
    """A call returns before its kernels finish, unless it has had to read a value."""

    def __init__(
        self,
        program: Program,
        device: "GpuDevice",
        kernels: "dict[int, BoundKernel]",
        concrete: Callable[[Any], Any],
    ) -> None:
        """`kernels` has one for the id of each launch. `concrete` evaluates any other sizes."""
        self.concrete = concrete
        self.program, self.device, self.kernels = program, device, kernels
        self.may_fail = any(kernel.may_fail for kernel in kernels.values())

    def __call__(self, arrays: Sequence[AnyArray]) -> None:
        try:
            _Run(self, arrays, checks_each_call=False).finish()
        except _FaultError:
            # Later launches have overwritten the evidence, so go again and stop at the fault.
            _Run(self, arrays, checks_each_call=True).finish()
            raise DeviceError("an input changed while it was being read") from None


class _Run:
    def __init__(
        self, loaded: BoundProgram, arrays: Sequence[AnyArray], checks_each_call: bool
    ) -> None:
        self.loaded, self.device, self.checks_each_call = loaded, loaded.device, checks_each_call
        program, status = loaded.program, self.device.holding(bytes(4)) if loaded.may_fail else None
        # The kernels' status comes last, and stands in for the cursors until they are set.
        spare = [DeviceArray(status, 0, (), np.dtype("int32"), ())] * (program.cursors + 1)
        self.buffers = cast(list[DeviceArray], [*arrays, *program.constants, *spare])

    def finish(self) -> None:
        self._block(self.loaded.program.instructions)
        self._check()

    def _has_failed(self) -> bool:
        return self.loaded.may_fail and self.device.is_set(self.buffers[-1].memory)

    def _check(self) -> None:
        if self._has_failed():
            raise _FaultError

    def _view(self, operand: Operand) -> DeviceArray:
        if 0 in operand.strided.shape:
            return self.device.allocator(operand.strided)()
        buffer = self.buffers[operand.buffer]
        return DeviceArray.of(buffer.memory, buffer.offset + operand.offset, operand.strided)

    def _is_true(self, predicate: Operand) -> bool:
        self._check()
        return bool(self.device.to_host(self._view(self.loaded.concrete(predicate))))

    def _block(self, block: Block) -> None:
        for instruction in block:
            match instruction:
                case KernelCall():
                    self._kernel_call(instruction)
                case HostCall():
                    self._host_call(self.loaded.concrete(instruction.operation))
                case Branch():
                    is_true = self._is_true(instruction.predicate)
                    self._block(instruction.if_true if is_true else instruction.if_false)
                case Loop():
                    self._loop(instruction)
                case _:
                    assert_never(instruction)

    def _kernel_call(self, call: KernelCall) -> None:
        for launch in call.launches:
            self.loaded.kernels[id(launch)].start(self.buffers)
        if self.checks_each_call and self._has_failed():
            host_calls.explain(self.loaded.concrete(call.operation), self.device, self._view)

    def _host_call(self, operation: Operation) -> None:
        """The compiler gives its outputs dense memory of their own, in row-major order."""
        self._check()
        results = host_calls.results_of(operation, self.device, self._view)
        for output, result in zip(operation.outputs, results, strict=True):
            view = self._view(output)
            self.device.require(view.dtype)
            data = np.ascontiguousarray(np.broadcast_to(result, view.shape), view.dtype)
            self.device.upload(view.memory, view.offset, data.reshape(-1).view(np.uint8))

    def _loop(self, loop: Loop) -> None:
        buffers, bound, concrete = self.buffers, loop.bound, self.loaded.concrete
        starts, slicings = concrete((list(loop.starts()), loop.slicings))
        for cursor, start in starts:
            buffers[cursor] = self._view(start)
        for iteration in itertools.count() if isinstance(bound, Test) else range(concrete(bound)):
            stopping.poll()
            if isinstance(bound, Test):
                self._block(bound.block)
                if not self._is_true(bound.predicate):
                    break
                if iteration == limits.most_iterations():
                    raise limits.too_many_iterations()
            self._block(loop.body)
            for cursor, _, step in slicings:
                buffers[cursor] = buffers[cursor]._replace(offset=buffers[cursor].offset + step)
            for current, following, _, _ in loop.carries:
                buffers[current], buffers[following] = buffers[following], buffers[current]
        self._block(loop.finish)
