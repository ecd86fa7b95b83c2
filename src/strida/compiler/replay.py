"""A graph whose inputs have symbolic shapes, and which is built again for the extents of a run.

Its symbols may be 0 or 1, and need not differ or agree. The compiler wants to know all that, so it
gets a *replay*: the same nodes on inputs from a `Signature`, each through its shape rule again.
"""

import functools
from collections.abc import Container, Sequence
from typing import Any

from strida.compiler.dynamic import DynamicFunction
from strida.compiler.ir import Builder, Function, Node, Value
from strida.core.device import AnyArray, Device, symbolic_if_possible
from strida.core.dims import Dim, Scope
from strida.core.dims.binding import Rows, point_of
from strida.core.dims.scope import Guards, Point
from strida.core.dims.signature import Signature
from strida.core.dims.substitution import mapped, substituted
from strida.core.dims.text import guard_as_text, values_as_text
from strida.core.errors import ShapeError, blame
from strida.core.spec import Shape, Spec
from strida.core.variants import Variants
from strida.runtime.executable import Executable
from strida.runtime.symbolic import rows_of

MOST_REPLAYS = 32


class GenericFunction:
    """It runs as a `CompiledFunction` does, but raises ShapeError for extents that do not fit."""

    def __init__(
        self,
        function: Function,
        scope: Scope,
        device: Device,
        optimize: bool = True,
        tune: bool = False,
        winograd: bool = True,
        row_major: Container[int] = (),
    ) -> None:
        """The guards that the scope has so far are conditions of the graph."""
        self.function, self.scope, self.guards = function, scope, dict(scope.home.guards)
        self.device, self.optimize, self.tune, self.winograd = device, optimize, tune, winograd
        self._row_major = row_major
        self._pattern = [x.shape for x in function.inputs]
        self._replays: Variants[DynamicFunction] = Variants(MOST_REPLAYS)

    def run(self, arrays: Sequence[AnyArray]) -> tuple[AnyArray, ...]:
        return self.for_inputs(arrays).run(arrays)

    def find(self, arrays: Sequence[AnyArray]) -> Executable | None:
        """The executable for any call, if it takes no compiling."""
        rows = rows_of(arrays)
        return self._replays.find(lambda each: each.find(rows))

    def for_inputs(self, arrays: Sequence[AnyArray]) -> Executable:
        """The arrays have the right ranks, and a symbol has the same value in them all."""
        if executable := self.find(arrays):
            return executable
        rows = rows_of(arrays)
        replay = self._replays.find_or_make(
            lambda each: each if each.admits(rows) else None,
            lambda: symbolic_if_possible(
                self.device,
                functools.partial(self._compiled, rows[: len(arrays)]),
                lambda each: each.executable(rows),
            ),
        )
        return replay.executable(rows)

    def point_at(self, rows: Rows) -> Point:
        """The symbols' values for inputs of these shapes."""
        return point_of(self._pattern, rows)

    def _compiled(self, rows: Rows, is_symbolic: bool) -> DynamicFunction:
        signature = Signature(is_symbolic and not self.tune)  # Tuning times kernels on one shape.
        shapes = tuple(map(signature.add, rows, map(_labels, self._pattern)))
        try:
            function = self.at_shapes(shapes)
        except ShapeError as error:
            raise self._with_numbers(error, rows) from None
        options = {"optimize": self.optimize, "tune": self.tune, "winograd": self.winograd}
        return DynamicFunction(
            function, signature, self.device, row_major=self._row_major, **options
        )

    def _with_numbers(self, error: ShapeError, rows: Rows) -> ShapeError:
        """The same error with numbers in place of expressions, and the values of the symbols."""
        try:
            self.at_shapes(rows)
        except ShapeError as concrete:
            error = concrete
        error.args = (f"{error} ({values_as_text(self.scope, self.point_at(rows))})",)
        return error

    def at_shapes(self, shapes: Rows) -> Function:
        symbols = self.point_at(shapes)
        _check_guards(self.scope, self.guards, symbols)
        return _replayed(self.function, symbols)


def _labels(shape: Shape) -> list[str | None]:
    """Equal extents of one axis are taken to stay equal, so that layers alike are planned once."""
    return [f"axis{axis}" if isinstance(n, Dim) else None for axis, n in enumerate(shape)]


def _check_guards(scope: Scope, guards: Guards, symbols: Point) -> None:
    for number, guard in guards.items():
        expression: Any = scope.expressions[number]
        if not guard.admits(substituted(expression, symbols)):
            raise ShapeError(f"the graph was built for {guard_as_text(expression, guard)}")


def _replayed(function: Function, symbols: Point) -> Function:
    builder = Builder()
    values = {x: Value(_spec_at(x, symbols)) for x in function.inputs}
    for node in function.nodes:
        with blame(node.op):
            inputs = [values.get(x, x) for x in node.inputs]
            results = builder.add_all(node.op, inputs, _attributes_at(node, symbols))
            for old, new in zip(node.outputs, results, strict=True):
                # What was built on the result may have read its shape.
                if new.spec != _spec_at(old, symbols):
                    raise ShapeError(f"it gives {new.spec}, but the graph was built for {old.spec}")
                values[old] = new
    inputs = [values[x] for x in function.inputs]
    return Function(inputs, builder.nodes, [values.get(y, y) for y in function.outputs])


def _spec_at(value: Value, symbols: Point) -> Spec:
    return Spec(substituted(value.shape, symbols), value.dtype)


def _attributes_at(node: Node, symbols: Point) -> Any:
    def replaced(x: object) -> object:
        return _replayed(x, symbols) if isinstance(x, Function) else substituted(x, symbols)

    return mapped(node.attributes, replaced)
