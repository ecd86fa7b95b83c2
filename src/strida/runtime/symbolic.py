"""A loaded program whose sizes are symbolic, and which is bound to the shapes of each call."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from strida.core.device import AnyArray, Device
from strida.core.dims.binding import Binder, Pattern, Rows, point_of
from strida.core.dims.scope import Guards, Scope
from strida.core.dims.substitution import Form, is_surely_same, substituted
from strida.core.spec import Strided
from strida.core.variants import Variants
from strida.runtime.executable import Executable
from strida.runtime.program import Program, without_idle_calls

T = TypeVar("T")

MOST_PROGRAMS = 32
REMEMBERED_BINDINGS = 32


class SymbolicExecutable:
    """Nothing in it changes, so threads may share it."""

    def __init__(
        self,
        program: Program,
        device: Device,
        scope: Scope,
        pattern: Pattern,
        guards: Guards | Binder,
    ) -> None:
        """`pattern` and `guards` say which calls it is right for. A stored one has its binder."""
        self.program, self.device, self.scope, self.pattern = program, device, scope, pattern
        self.template = device.load_symbolic(program)
        # A decoder's many results are mostly alike, and then share an allocator.
        numbers: dict[Form, int] = {}
        self.kinds = [numbers.setdefault(Form(y), len(numbers)) for y in program.results]
        results: list[Any] = [form.value for form in numbers]
        self.dtypes = [result.dtype for result in results]
        self.has_arena = not is_surely_same(program.arena_bytes, 0)
        if not isinstance(guards, Binder):
            layouts = [(result.shape, result.strides) for result in results]
            wanted = self.template.sizes, layouts, program.arena_bytes
            guards = Binder.of(scope, pattern, guards, wanted)
        self.binder = guards

    def bind(self, rows: Rows) -> Executable | None:
        """None if the program is not for these shapes and strides."""
        values = self.binder.bind(rows)
        return None if values is None else _Bound(self, rows, *values)


def rows_of(inputs: Sequence[AnyArray], integers: Rows = ()) -> Rows:
    """What `bind` takes: the shapes, any integers that the trace knows, and the strides."""
    return (*[x.shape for x in inputs], *integers, *[x.strides for x in inputs])


class Programs:
    """The programs of one function, and their latest bindings."""

    def __init__(self, *programs: SymbolicExecutable) -> None:
        self._programs: Variants[SymbolicExecutable] = Variants(MOST_PROGRAMS, programs)
        self._bound: dict[Rows, Executable] = {}

    def find(self, rows: Rows) -> Executable | None:
        """The executable for any call, if it takes no compiling."""
        found = self._bound.get(rows)
        if found is None and (found := self._programs.find(lambda each: each.bind(rows))):
            self._remember(rows, found)
        return found

    def admits(self, rows: Rows) -> bool:
        """Whether `executable` can serve this call."""
        return self.find(rows) is not None

    def executable(self, rows: Rows) -> Executable:
        found = self.find(rows)
        assert found is not None
        return found

    def _remember(self, rows: Rows, executable: Executable) -> None:
        """Binding again is cheap, so the oldest goes, and a hit has nothing to note."""
        self._bound[rows] = executable
        if len(self._bound) > REMEMBERED_BINDINGS:
            with suppress(KeyError, RuntimeError):  # Another thread is changing it.
                del self._bound[next(iter(self._bound))]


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
