"""A function that is compiled once for many shapes. `core/dims/` explains symbolic extents."""

import functools
from collections.abc import Callable
from typing import Any

from strida.compiler.ir import Function
from strida.compiler.lowering.cases import SymbolicPlanner
from strida.compiler.lowering.function import program_of_function
from strida.compiler.pipeline import CompiledFunction, show_program
from strida.core.device import Device
from strida.core.dims import Scope, value_of
from strida.core.dims.binding import Binder, Rows, point_of
from strida.core.dims.expressions import LARGEST_SYMBOL, symbol
from strida.core.dims.signature import Signature
from strida.core.spec import Spec, Strided
from strida.runtime.executable import Executable
from strida.runtime.symbolic import Programs, SymbolicExecutable


class DynamicFunction(Programs):
    """It serves the calls that fit a signature, and pass the guards of the trace and the passes.

    Lowering has guards of its own, so it may have several programs. Where the signature is not
    symbolic, they are those of an ordinary `CompiledFunction`.
    """

    def __init__(
        self, function: Function, signature: Signature, device: Device, **options: Any
    ) -> None:
        """The options are those of `CompiledFunction`."""
        super().__init__()
        self.compiled, self._signature = CompiledFunction(function, device, **options), signature
        self.on_lowered: Callable[[SymbolicExecutable], None] | None = None
        self._traced = function  # What the passes made of its constants lives as long as they do.
        self._guards = dict(signature.scope.home.guards)
        self._planner = SymbolicPlanner(device, signature.scope)

    def admits(self, rows: Rows) -> bool:
        traced = list(rows[: len(self._signature.rows)])
        if traced == self._signature.rows:
            return True
        return bool(self._signature.scope.symbols) and self._binder.bind(tuple(traced)) is not None

    @functools.cached_property
    def _binder(self) -> Binder:
        return Binder.of(self._signature.scope, self._signature.pattern, self._guards, ())

    def executable(self, rows: Rows) -> Executable:
        if (found := self._bound.get(rows)) is None:
            if self._signature.is_symbolic:
                lower = functools.partial(self._lowered, rows)
                found = self._programs.find_or_make(lambda each: each.bind(rows), lower)
            else:
                found = self.compiled.for_layout(rows[len(self._signature.rows) :])
            self._remember(rows, found)
        return found

    def _lowered(self, rows: Rows) -> SymbolicExecutable:
        scope, pattern = self._signature.scope, self._signature.pattern
        function, device = self.compiled.function, self.compiled.device
        with scope.visiting(point_of(pattern, rows[: len(pattern)])) as visit:
            visit.require_all(self._guards)
            pairs = enumerate(zip(function.inputs, rows[len(pattern) :], strict=True))
            layouts = [_layout(scope, f"input{n}", x.spec, strides) for n, (x, strides) in pairs]
            feeds = [strided for strided, _ in layouts]
            row_major = self.compiled.row_major
            program = program_of_function(function, feeds, device, self._planner.cases, row_major)
            show_program(program)
            whole = (*pattern, *(row for _, row in layouts))
            executable = SymbolicExecutable(program, device, scope, whole, visit.guards)
        if self.on_lowered:
            self.on_lowered(executable)
        return executable


def _layout(
    scope: Scope, name: str, spec: Spec, byte_strides: tuple[int, ...]
) -> tuple[Strided, list[int | None]]:
    """An input's symbolic strides, and the pattern for them in bytes.

    A stride that is not what a dense array in this order has is a symbol of its own.
    """
    size, extents = spec.dtype.itemsize, tuple(map(value_of, spec.shape))
    dense = Strided.dense(spec, Strided(extents, spec.dtype, byte_strides).memory_order())
    strides = list(dense.strides)
    pattern: list[int | None] = [*dense.byte_strides]
    for axis, (extent, actual) in enumerate(zip(extents, byte_strides, strict=True)):
        if extent == 1 or 0 in extents:  # These are numbers in a signature.
            pattern[axis] = None
        elif actual in (0, size, -size):
            strides[axis], pattern[axis] = actual // size, actual
        elif actual != value_of(strides[axis]) * size:
            stride = symbol(scope, f"{name} stride {axis}", actual, low=-LARGEST_SYMBOL)
            scope.visit.point[stride.number] = actual
            is_addressable = stride % size == 0  # A guard, since `find` gets unchecked feeds.
            assert is_addressable
            strides[axis], pattern[axis] = stride // size, stride
    return Strided(spec.shape, spec.dtype, tuple(strides)), pattern
