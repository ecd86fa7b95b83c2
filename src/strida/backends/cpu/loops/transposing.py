"""Copies in which the source is dense along one axis and the destination along another.

Both sides move whole vectors, and shuffles do the rest. *Rows* are dense in the source.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu import vectors
from strida.backends.cpu.target import Target
from strida.backends.cpu.vectors import Lanes
from strida.core.spec import Strided
from strida.kernel.axes import Cut, Position, axes_of, describe, each_position, take_piece, volume
from strida.kernel.calling import Arguments, Launch
from strida.kernel.control import loop, when
from strida.kernel.memory import Pointer
from strida.kernel.types import Type
from strida.kernel.values import Value, constant, minimum, take
from strida.ops.expression import Loop

MOST_WOVEN_ROWS = 4
SHORTEST_SIDE = 8
MOST_ROWS, CHUNK_ELEMENTS = 64, 2**14


class Form(NamedTuple):
    element: Type
    woven_rows: int  # If a few rows alternate without gaps; or else 0, for squares.
    outer_axes: int


def plan(target: Target, arrays: Sequence[Strided], step: Loop) -> Launch | None:
    (source, result, *_), terms = arrays, step.expression.terms
    is_copy = (
        len(arrays) == 2 and [t.op for t in terms] == ["copy"] and not step.expression.counters
    )
    element = Type.of(source.dtype)
    if not is_copy or element.bits < 32 or not target.masks_stores_of(element):
        return None
    axes = axes_of(step.shape, arrays, result.memory_order())
    columns = next((axis for axis in axes[:-1] if axis.strides[0] == 1), None)
    if columns is None or columns.size < SHORTEST_SIDE or axes[-1].strides[1] != 1:
        return None
    axes.remove(columns)
    rows = axes.pop()
    is_woven = rows.size <= MOST_WOVEN_ROWS and columns.strides[1] == rows.size
    if not is_woven and rows.size < SHORTEST_SIDE:
        return None
    lanes = target.vector_bits // element.bits
    down = Cut.evenly(rows.size, MOST_ROWS, lanes)
    across = Cut.evenly(columns.size, CHUNK_ELEMENTS // min(rows.size, down.piece), lanes)
    outer = Cut.evenly(volume(axes), CHUNK_ELEMENTS // (min(rows.size, down.piece) * across.piece))
    sizes = down.sizes("rows") | across.sizes("columns") | outer.sizes("outer")
    sizes |= {"row stride": rows.strides[0], "column stride": columns.strides[1]}
    form = Form(element, rows.size * is_woven, describe(sizes, "outer", axes, 2))
    return Launch(generate, form, sizes, down.pieces * across.pieces * outer.pieces)


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    first_row, stop_row, rest = take_piece(arguments, "rows", chunk)
    first_column, stop_column, rest = take_piece(arguments, "columns", rest)
    first, stop, _ = take_piece(arguments, "outer", rest)
    lanes, down = target.vector_bits // form.element.bits, arguments.size("row stride")
    across = arguments.size("column stride")
    with each_position(Position(arguments), "outer", form.outer_axes, first, stop) as (position, _):
        source, result = (arguments.buffer(n, form.element) + position.offset(n) for n in (0, 1))
        with loop(first_column, stop_column, lanes) as column:
            corner, end, count = source + column, result + column * across, stop_column - column
            if form.woven_rows:
                _weave(target, [corner + n * down for n in range(form.woven_rows)], end, count)
            else:
                with loop(first_row, stop_row, lanes) as row:
                    starts = [corner + minimum(row + n, stop_row - 1) * down for n in range(lanes)]
                    _turn(target, starts, end + row, across, stop_row - row, count)


def _load(target: Target, starts: Sequence[Pointer], count: Value) -> list[Value]:
    real = Lanes(target.vector_bits // starts[0].element.bits, 0, count)
    return [vectors.load_exactly(target, start, constant(1), real) for start in starts]


def _weave(target: Target, starts: Sequence[Pointer], result: Pointer, count: Value) -> None:
    rows = _load(target, starts, count)
    lanes, height = rows[0].lanes, len(rows)
    for first in range(0, height * lanes, lanes):
        woven = take(rows, [n % height * lanes + n // height for n in range(first, first + lanes)])
        real = Lanes(lanes, 0, count * height - first)
        vectors.store(target, result + first, constant(1), real, woven)


def _turn(
    target: Target,
    starts: Sequence[Pointer],
    result: Pointer,
    step: Value,
    rows: Value,
    count: Value,
) -> None:
    for n, column in enumerate(vectors.transposed(_load(target, starts, count))):
        with when(count > n):
            vectors.store(
                target, result + n * step, constant(1), Lanes(column.lanes, 0, rows), column
            )
