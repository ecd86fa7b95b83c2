"""softmax(f(q @ k)) @ v, without storing the scores.

A chunk has some queries of one head. It packs that head's keys and values, and then takes a few
queries at a time through all three stages while their scores are in the cache.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.contract import tile
from strida.backends.cpu.contract.strips import Strip, dense_axis, pack_panel
from strida.backends.cpu.contract.tile import Runs, TileForm
from strida.backends.cpu.loops.streams import DENSE, Spot, Stream, walk_of
from strida.backends.cpu.runtime import MOST_KEPT_SCRATCH
from strida.backends.cpu.target import Target
from strida.backends.cpu.vectors import Lanes
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel import maths
from strida.kernel.axes import Cut, Position, axes_of, describe, stride_names, take_piece, volume
from strida.kernel.calling import Arguments, Launch
from strida.kernel.control import loop, otherwise, when
from strida.kernel.evaluation import Evaluation
from strida.kernel.folds import Fold
from strida.kernel.memory import Pointer, Variable, local_array, subnormals_as_zero
from strida.kernel.types import FLOAT32, INT32, INT64, Type
from strida.kernel.values import Value, constant, minimum, where
from strida.ops.expression import Expression

QUERIES = 24  # At a time. Every tile's number of rows divides it.
WANTED_CHUNKS, FEWEST_QUERIES = 8, 2 * QUERIES
QUERY, KEY, VALUE = range(3)  # Then come the further inputs of f, and the result.


class Form(NamedTuple):
    scoring: Expression
    walks: tuple[str, ...]  # Of its further inputs.
    key_tile: TileForm
    value_tile: TileForm
    dense_axes: tuple[str, str]  # Of the keys and of the values.
    batch_axes: int


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], scoring: Expression
) -> list[Launch] | None:
    (q, k, v, *others), (y,), arrays = inputs, outputs, [*inputs, *outputs]
    (depth, keys), (*stack, queries, width) = k.shape[-2:], y.shape
    tiles = TileForm.of(target, FLOAT32, 2**20), TileForm.of(target, FLOAT32, width)
    pitch, padded_width = (
        ceil_div(n, t.width) * t.width for n, t in zip((keys, width), tiles, strict=True)
    )
    cells = pitch * (depth + padded_width + QUERIES) + tile.MOST_ROWS * max(t.width for t in tiles)
    if q.strides[-1] != 1 or y.strides[-1] != 1 or cells * 4 > MOST_KEPT_SCRATCH:
        return None
    batch = axes_of(y.shape, arrays, range(len(stack)))
    wanted = ceil_div(queries * volume(batch), WANTED_CHUNKS)
    rows = Cut.evenly(queries, max(wanted, FEWEST_QUERIES), QUERIES)
    sizes = rows.sizes("queries") | {"depth": depth, "keys": keys, "width": width, "pitch": pitch}
    sizes["padded width"] = padded_width
    for name, axis in (("down", -2), ("inner", -1)):
        strides = [x.strides_in(len(y.shape))[axis] for x in arrays]
        sizes.update(zip(stride_names(name, len(arrays)), strides, strict=True))
    form = Form(
        scoring,
        tuple(walk_of(len(x.shape), x.strides_in(len(y.shape))[-1]) for x in others),
        *tiles,
        (dense_axis(k.strides[-1], k.strides[-2]), dense_axis(v.strides[-1], v.strides[-2])),
        describe(sizes, "batch", batch, len(arrays)),
    )
    return [Launch(generate, form, sizes, volume(batch) * rows.pieces, cells * 4)]


def generate(target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
    _Head(target, form, arguments, chunk).emit()


class _Head:
    def __init__(self, target: Target, form: Form, arguments: Arguments, chunk: Value) -> None:
        self.target, self.form, self.arguments = target, form, arguments
        self.size, self.lanes = arguments.size, form.key_tile.lanes
        self.first, self.stop, rest = take_piece(arguments, "queries", chunk)
        self.head = Position(arguments).unravelled("batch", form.batch_axes, rest)
        pairs = enumerate(zip(form.scoring.inputs[1:], form.walks, strict=True), VALUE + 1)
        self.others = [Stream(target, arguments, n, Type.of(t), walk) for n, (t, walk) in pairs]
        self.result = Stream(target, arguments, VALUE + 1 + len(self.others), FLOAT32, DENSE)
        self.keys = arguments.scratch.to(FLOAT32)
        self.values = self.keys + self.size("pitch") * self.size("depth")
        self.scores = self.values + self.size("pitch") * self.size("padded width")
        self.totals = self.scores + self.size("pitch") * QUERIES
        self.table = local_array(INT64.vector(2 * QUERIES))
        self.shares = local_array(FLOAT32.vector(QUERIES))  # One over each row's sum.

    def emit(self) -> None:
        size = self.size
        self._pack(KEY, self.keys, size("depth"), size("keys"), self.form.key_tile.width)
        self._pack(VALUE, self.values, size("keys"), size("width"), self.form.value_tile.width)
        with loop(self.first, self.stop, QUERIES) as first:
            count = minimum(self.stop - first, QUERIES)
            self._score(first, count)
            with subnormals_as_zero():  # The softmax is an operand of the second product.
                with loop(0, count) as row:
                    self.shares[row] = 1 / self._exponentiate(self.scores + row * size("pitch"))
                self._blend(first, count)

    def _start_of(self, operand: int) -> Pointer:
        return self.arguments.buffer(operand, FLOAT32) + self.head.offset(operand)

    def _pack(
        self, operand: int, panels: Pointer, depth: Value, columns: Value, width: int
    ) -> None:
        along, deep = self.size(f"inner stride {operand}"), self.size(f"down stride {operand}")
        with loop(0, columns, width) as column:
            corner, axis = (
                self._start_of(operand) + column * along,
                self.form.dense_axes[operand - KEY],
            )
            strip = Strip(corner, axis, along, deep, columns - column, depth)
            pack_panel(self.target, strip, panels + column * depth, width)

    def _list_rows(self, start: Pointer, step: Value, count: Value) -> None:
        with loop(0, count + 1) as row:  # A tile may take one row too many.
            self.table[row] = (start + minimum(row, count - 1) * step).address.to(INT64)

    def _score(self, first: Value, count: Value) -> None:
        size, form, step = self.size, self.form.key_tile, self.size(f"down stride {QUERY}")
        self._list_rows(self._start_of(QUERY) + first * step, step, count)
        with loop(0, size("keys"), form.width) as column, loop(0, count, form.rows) as row:
            runs, panel = (
                Runs(self.table + row, 0, 1, 0, size("depth")),
                self.keys + column * size("depth"),
            )
            with subnormals_as_zero():
                tile.multiply(form, count - row, runs, panel, self.totals, False, constant(0))
            with loop(0, minimum(count - row, form.rows)) as n:
                line = self.scores + (row + n) * size("pitch")
                self._store_scores(self.totals + n * form.width, line, first + row + n, column)

    def _store_scores(self, sums: Pointer, line: Pointer, query: Value, first: Value) -> None:
        """Lanes past the last key get minus infinity."""
        lanes, width, left = self.lanes, self.form.key_tile.width, self.size("keys") - first
        position = self.head.moved("down", query)

        def scored(n: Value | int, real: Lanes) -> Value:
            def fetch(number: int) -> Value | None:
                if number == 0:
                    return (sums + n).load(lanes)
                spot = Spot(position, first + n, real)
                return self.others[number - 1].load(spot) if number <= len(self.others) else None

            return Evaluation(self.form.scoring, fetch)[self.form.scoring.outputs[0]]

        with when(left >= width):
            for n in range(0, width, lanes):
                (line + first + n).store(scored(n, Lanes(lanes)))
        with otherwise(), loop(0, left, lanes) as start:
            is_real = constant(range(lanes), INT32) < (left - start).to(INT32)
            (line + first + start).store(
                where(is_real, scored(start, Lanes(lanes, 0, left - start)), -math.inf)
            )

    def _exponentiate(self, line: Pointer) -> Value:
        """Returns the sum. A NaN is passed over by the maximum, but spoils the sum."""
        lanes, vector = self.lanes, FLOAT32.vector(self.lanes)
        largest, total = Variable(constant(-math.inf, vector)), Variable(constant(0, vector))
        with loop(0, self.size("keys"), lanes) as n:
            scores = (line + n).load(lanes)
            largest.set(where(scores > largest.get(), scores, largest.get()))
        top = Fold("max", FLOAT32).across_lanes(largest.get())
        with loop(0, self.size("keys"), lanes) as n:
            (line + n).store(power := maths.exp_of_negative((line + n).load(lanes) - top))
            total.set(total.get() + power)
        return Fold("sum", FLOAT32).across_lanes(total.get())

    def _blend(self, first: Value, count: Value) -> None:
        size, form, lanes = self.size, self.form.value_tile, self.lanes
        self._list_rows(self.scores, size("pitch"), count)
        with loop(0, size("width"), form.width) as column, loop(0, count, form.rows) as row:
            runs, panel = (
                Runs(self.table + row, 0, 1, 0, size("keys")),
                self.values + column * size("keys"),
            )
            tile.multiply(form, count - row, runs, panel, self.totals, False, constant(0))
            left = minimum(size("width") - column, form.width)
            with loop(0, minimum(count - row, form.rows)) as n, loop(0, left, lanes) as start:
                spot = Spot(
                    self.head.moved("down", first + row + n),
                    column + start,
                    Lanes(lanes, 0, left - start),
                )
                self.result.store(
                    spot, (self.totals + n * form.width + start).load(lanes) * self.shares[row + n]
                )
