"""A loaded program whose sizes are symbolic, and which is bound to the shapes of each call."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from strida.core.device import BindingDevice
from strida.core.dims.binding import Binder, Pattern, Rows, point_of
from strida.core.dims.scope import Guards, Scope
from strida.core.dims.substitution import Form, substituted
from strida.core.spec import Strided
from strida.runtime.executable import Executable
from strida.runtime.program import Program, without_idle_calls

T = TypeVar("T")


class SymbolicExecutable:
    """Nothing in it changes, so threads may share it."""

    def __init__(
        self,
        program: Program,
        device: BindingDevice,
        scope: Scope,
        pattern: Pattern,
        guards: Guards,
    ) -> None:
        """`pattern` and `guards` say which calls the program is right for."""
        self.program, self.device, self.pattern = program, device, pattern
        self.template = device.load_symbolic(program)
        # A decoder's many results are mostly alike, and then share an allocator.
        kinds = {Form(result): result for result in program.results}
        self.kinds = [list(kinds).index(Form(result)) for result in program.results]
        self.dtypes = [result.dtype for result in kinds.values()]
        results = [(result.shape, result.strides) for result in kinds.values()]
        wanted = self.template.sizes, results, program.arena_bytes
        self._binder = Binder.of(scope, pattern, guards, wanted)
        self.has_arena = not _is_zero(program.arena_bytes)

    def bind(self, rows: Rows) -> Executable | None:
        """None if the program is not for these shapes and strides."""
        values = self._binder.bind(rows)
        return None if values is None else _Bound(self, rows, *values)


def _is_zero(number: int) -> bool:
    return type(number) is int and not number


class _Bound(Executable):
    """It has only what a run needs. The program is worked out when a profile asks for it."""

    def __init__(
        self,
        source: SymbolicExecutable,
        rows: Rows,
        sizes: tuple[int, ...],
        results: tuple[Any, ...],
        arena_bytes: int,
    ) -> None:
        template, self.device = source.template, source.device
        self._symbolic = source.program
        self._concrete: Callable[[Any], Any] = functools.partial(_concrete, source.pattern, rows)
        allocators = [
            template.allocator(Strided(shape, dtype, strides))
            for (shape, strides), dtype in zip(results, source.dtypes, strict=True)
        ]
        self._prepare(
            template.bound(sizes, self._concrete),
            source.program,
            [allocators[kind] for kind in source.kinds],
            template.arena_allocator(arena_bytes) if source.has_arena else None,
        )

    @functools.cached_property
    def program(self) -> Program:  # type: ignore[override]
        return without_idle_calls(self._concrete(self._symbolic))


def _concrete(pattern: Pattern, rows: Rows, value: T) -> T:
    return substituted(value, point_of(pattern, rows))
