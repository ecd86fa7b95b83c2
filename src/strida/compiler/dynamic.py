"""A function that is compiled once for many shapes. `core/dims/` explains symbolic extents."""

import functools
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from strida.compiler.ir import Function
from strida.compiler.lowering.cases import SymbolicPlanner
from strida.compiler.lowering.function import program_of_function
from strida.compiler.pipeline import CompiledFunction, show_program
from strida.core.device import AnyArray, BindingDevice, Device
from strida.core.dims import Scope, value_of
from strida.core.dims.binding import Binder, Rows, point_of
from strida.core.dims.expressions import LARGEST_SYMBOL, symbol
from strida.core.dims.signature import Signature
from strida.core.spec import Spec, Strided
from strida.core.variants import Variants
from strida.runtime.executable import Executable
from strida.runtime.symbolic import SymbolicExecutable

MOST_PROGRAMS = 32
REMEMBERED_BINDINGS = 32


def rows_of(inputs: Sequence[AnyArray], integers: Rows = ()) -> Rows:
    """What a signature describes: the inputs' shapes, then any integers that the trace knows."""
    return (*[x.shape for x in inputs], *integers)


class DynamicFunction:
    """It serves the calls that fit a signature, and pass the guards of the trace and the passes.

    Lowering has guards of its own, so it may have several programs. A signature without symbols
    gives an ordinary `CompiledFunction`.
    """

    def __init__(self, function: Function, signature: Signature, device: Device, **options: bool):
        """The options are those of `CompiledFunction`."""
        self.compiled, self.device = CompiledFunction(function, device, **options), device
        self._scope, self._pattern = signature.scope, tuple(signature.pattern)
        self._is_static, self._guards = not self._scope.symbols, dict(self._scope.home.guards)
        self._first_rows = tuple(signature.rows)
        self._planner = SymbolicPlanner(device, self._scope)
        self._programs: Variants[SymbolicExecutable] = Variants(MOST_PROGRAMS)
        self._bound: dict[Rows, Executable] = {}

    def admits(self, rows: Rows) -> bool:
        if rows == self._first_rows:
            return True
        return not self._is_static and self._binder.bind(rows) is not None

    @functools.cached_property
    def _binder(self) -> Binder:
        return Binder.of(self._scope, self._pattern, self._guards, ())

    def find(self, inputs: Sequence[AnyArray], integers: Rows = ()) -> Executable | None:
        """The executable for any call, if it takes no lowering."""
        key = (*[x.shape for x in inputs], *integers, *[x.strides for x in inputs])
        found = self._bound.get(key)
        if found is None and (found := self._programs.find(lambda each: each.bind(key))):
            self._remember(key, found)
        return found

    def for_inputs(self, inputs: Sequence[AnyArray], integers: Rows = ()) -> Executable:
        """The executable for a call that it admits."""
        rows = rows_of(inputs, integers)
        key = (*rows, *[x.strides for x in inputs])
        if (found := self._bound.get(key)) is None:
            if self._is_static:
                found = self.compiled.for_inputs(inputs)
            else:
                lower = functools.partial(self._lowered, rows, inputs)
                found = self._programs.find_or_make(lambda each: each.bind(key), lower)
            self._remember(key, found)
        return found

    def _remember(self, key: Rows, executable: Executable) -> None:
        """Binding again is cheap, so the oldest goes, and a hit has nothing to note."""
        self._bound[key] = executable
        if len(self._bound) > REMEMBERED_BINDINGS:
            with suppress(KeyError, RuntimeError):  # Another thread is changing it.
                del self._bound[next(iter(self._bound))]

    def _lowered(self, rows: Rows, inputs: Sequence[AnyArray]) -> SymbolicExecutable:
        scope, function, device = self._scope, self.compiled.function, self.device
        assert isinstance(device, BindingDevice)
        with scope.visiting(point_of(self._pattern, rows)) as visit:
            visit.require_all(self._guards)
            pairs = enumerate(zip(function.inputs, inputs, strict=True))
            layouts = [_layout(scope, f"input{n}", x.spec, array) for n, (x, array) in pairs]
            feeds = [strided for strided, _ in layouts]
            row_major = self.compiled.has_row_major_results
            program = program_of_function(function, feeds, device, self._planner.cases, row_major)
            show_program(program)
            pattern = (*self._pattern, *(row for _, row in layouts))
            return SymbolicExecutable(program, device, scope, pattern, visit.guards)


def _layout(scope: Scope, name: str, spec: Spec, array: AnyArray) -> tuple[Strided, list[Any]]:
    """An input's symbolic strides, and the pattern for them in bytes.

    A stride that is not what a dense array in this order has is a symbol of its own.
    """
    dense, size = Strided.dense(spec, Strided.of(array).memory_order()), spec.dtype.itemsize
    strides, pattern = list(dense.strides), list(dense.byte_strides)
    for axis, (extent, actual) in enumerate(zip(spec.shape, array.strides, strict=True)):
        if extent == 1 or 0 in spec.shape:
            pattern[axis] = None  # type: ignore[call-overload]
        elif actual in (0, size, -size):
            strides[axis], pattern[axis] = actual // size, actual
        elif actual != value_of(pattern[axis]):
            stride = symbol(scope, f"{name} stride {axis}", actual, low=-LARGEST_SYMBOL)
            scope.visit.point[stride.number] = actual
            is_addressable = stride % size == 0  # A guard, since `find` gets unchecked feeds.
            assert is_addressable
            strides[axis], pattern[axis] = stride // size, stride
    return Strided(spec.shape, spec.dtype, tuple(strides)), pattern
