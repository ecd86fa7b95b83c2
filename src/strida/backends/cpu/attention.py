"""Fused attention: softmax(f(q @ k)) @ v, without storing the scores.

A chunk has some queries of one head. It packs that head's keys and values, and then takes a few
queries at a time through both GEMMs and the softmax while their scores are in the cache.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.microkernel import IndirectRows, MicroTile
from strida.backends.cpu.gemm.packing import Submatrix, dense_axis, pack_panel
from strida.backends.cpu.loops.streams import DENSE, Spot, Stream, walk_of
from strida.core.dims import larger
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer, Variable, local_array, subnormals_as_zero
from strida.kernel.lang.types import FLOAT32, INT32, INT64, Type
from strida.kernel.lang.values import Expr, constant, is_nan, minimum, where
from strida.kernel.lib import maths
from strida.kernel.lib.axes import (
    Cut,
    Position,
    axes_of,
    describe,
    stride_names,
    take_piece,
    volume,
)
from strida.kernel.lib.evaluation import Evaluation
from strida.kernel.lib.reductions import Reduction
from strida.ops.attention import Attention
from strida.ops.computation import Computation
from strida.runtime.thread_pool import MOST_KEPT_SCRATCH

QUERIES = 24  # At a time. Every MR divides it.
WANTED_CHUNKS, FEWEST_QUERIES = 8, 2 * QUERIES
QUERY, KEY, VALUE = range(3)  # Then come the further inputs of f, and the result.


class Config(NamedTuple):
    scoring: Computation
    zeroes_nan_rows: bool
    walks: tuple[str, ...]  # Of its further inputs.
    key_tile: MicroTile
    value_tile: MicroTile
    dense_axes: tuple[str, str]  # Of the keys and of the values.
    batch_axes: int


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], attention: Attention
) -> list[Launch] | None:
    (q, k, v, *others), (y,), arrays = inputs, outputs, [*inputs, *outputs]
    (depth, keys), (*stack, queries, width) = k.shape[-2:], y.shape
    tiles = MicroTile.of(target, FLOAT32, 2**20), MicroTile.of(target, FLOAT32, width)
    pitch, padded_width = (
        ceil_div(n, t.nr) * t.nr for n, t in zip((keys, width), tiles, strict=True)
    )
    elements = pitch * (depth + padded_width + QUERIES) + microkernel.LARGEST_MR * max(
        t.nr for t in tiles
    )
    if q.strides[-1] != 1 or y.strides[-1] != 1 or elements * 4 > MOST_KEPT_SCRATCH:
        return None
    batch = axes_of(y.shape, arrays, range(len(stack)))
    wanted = ceil_div(queries * volume(batch), WANTED_CHUNKS)
    rows = Cut.evenly(queries, larger(wanted, FEWEST_QUERIES), QUERIES)
    sizes = rows.sizes("queries") | {"depth": depth, "keys": keys, "width": width, "pitch": pitch}
    sizes["padded width"] = padded_width
    for name, axis in (("down", -2), ("inner", -1)):
        strides = [x.strides_in(len(y.shape))[axis] for x in arrays]
        sizes.update(zip(stride_names(name, len(arrays)), strides, strict=True))
    config = Config(
        attention.scoring,
        attention.zeroes_nan_rows,
        tuple(walk_of(len(x.shape), x.strides_in(len(y.shape))[-1]) for x in others),
        *tiles,
        (dense_axis(k.strides[-1], k.strides[-2]), dense_axis(v.strides[-1], v.strides[-2])),
        describe(sizes, "batch", batch, len(arrays)),
    )
    return [Launch(generate, config, sizes, volume(batch) * rows.pieces, elements * 4)]


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _AttentionHead(target, config, arguments, chunk).emit()


class _AttentionHead:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.config, self.arguments = target, config, arguments
        self.size, self.lanes = arguments.size, config.key_tile.lanes
        self.first, self.stop, rest = take_piece(arguments, "queries", chunk)
        self.head = Position(arguments).unravelled("batch", config.batch_axes, rest)
        pairs = enumerate(zip(config.scoring.inputs[1:], config.walks, strict=True), VALUE + 1)
        self.others = [Stream(target, arguments, n, Type.of(t), walk) for n, (t, walk) in pairs]
        self.result = Stream(target, arguments, VALUE + 1 + len(self.others), FLOAT32, DENSE)
        self.keys = arguments.scratch.to(FLOAT32)
        self.values = self.keys + self.size("pitch") * self.size("depth")
        self.scores = self.values + self.size("pitch") * self.size("padded width")
        self.totals = self.scores + self.size("pitch") * QUERIES
        self.indirection = local_array(INT64.vector(2 * QUERIES))
        self.reciprocals = local_array(FLOAT32.vector(QUERIES))  # One over each row's sum.

    def emit(self) -> None:
        size = self.size
        self._pack(KEY, self.keys, size("depth"), size("keys"), self.config.key_tile.nr)
        self._pack(VALUE, self.values, size("keys"), size("width"), self.config.value_tile.nr)
        with loop(self.first, self.stop, QUERIES) as first:
            count = minimum(self.stop - first, QUERIES)
            self._score(first, count)
            with subnormals_as_zero():  # The softmax is an operand of the second product.
                with loop(0, count) as row:
                    line = self.scores + row * size("pitch")
                    total = self._exponentiate(line)
                    if self.config.zeroes_nan_rows:
                        total = self._zero_if_nan(line, total)
                    self.reciprocals[row] = 1 / total
                self._weigh_values(first, count)

    def _start_of(self, operand: int) -> Pointer:
        return self.arguments.buffer(operand, FLOAT32) + self.head.offset(operand)

    def _pack(self, operand: int, panels: Pointer, depth: Expr, columns: Expr, width: int) -> None:
        along, deep = self.size(f"inner stride {operand}"), self.size(f"down stride {operand}")
        with loop(0, columns, width) as column:
            corner, axis = (
                self._start_of(operand) + column * along,
                self.config.dense_axes[operand - KEY],
            )
            source = Submatrix(corner, axis, along, deep, columns - column, depth)
            pack_panel(self.target, source, panels + column * depth, width)

    def _score(self, first: Expr, count: Expr) -> None:
        size, tile, step = self.size, self.config.key_tile, self.size(f"down stride {QUERY}")
        microkernel.fill_indirection(
            self.indirection, self._start_of(QUERY) + first * step, step, count
        )
        with loop(0, size("keys"), tile.nr) as column, loop(0, count, tile.mr) as row:
            rows_of_a, panel = (
                IndirectRows(self.indirection + row, 0, 1, 0, size("depth")),
                self.keys + column * size("depth"),
            )
            with subnormals_as_zero():
                microkernel.call(
                    tile, count - row, rows_of_a, panel, self.totals, False, constant(0)
                )
            with loop(0, minimum(count - row, tile.mr)) as n:
                line = self.scores + (row + n) * size("pitch")
                self._store_scores(self.totals + n * tile.nr, line, first + row + n, column)

    def _store_scores(self, sums: Pointer, line: Pointer, query: Expr, first: Expr) -> None:
        """Lanes past the last key get minus infinity."""
        lanes, width, left = self.lanes, self.config.key_tile.nr, self.size("keys") - first
        position = self.head.moved("down", query)

        def scored(n: Expr | int, real: Lanes) -> Expr:
            def fetch(number: int) -> Expr | None:
                if number == 0:
                    return (sums + n).load(lanes)
                spot = Spot(position, first + n, real)
                return self.others[number - 1].load(spot) if number <= len(self.others) else None

            return Evaluation(self.config.scoring, fetch)[self.config.scoring.outputs[0]]

        with when(left >= width):
            for n in range(0, width, lanes):
                (line + first + n).store(scored(n, Lanes(lanes)))
        with otherwise(), loop(0, left, lanes) as start:
            is_real = constant(range(lanes), INT32) < (left - start).to(INT32)
            (line + first + start).store(
                where(is_real, scored(start, Lanes(lanes, 0, left - start)), -math.inf)
            )

    def _exponentiate(self, line: Pointer) -> Expr:
        """Returns the sum. A NaN is passed over by the maximum, but spoils the sum."""
        lanes, vector = self.lanes, FLOAT32.vector(self.lanes)
        largest, total = Variable(constant(-math.inf, vector)), Variable(constant(0, vector))
        with loop(0, self.size("keys"), lanes) as n:
            scores = (line + n).load(lanes)
            largest.set(where(scores > largest.get(), scores, largest.get()))
        top = Reduction("max", FLOAT32).across_lanes(largest.get())
        with loop(0, self.size("keys"), lanes) as n:
            (line + n).store(power := maths.exp_of_negative((line + n).load(lanes) - top))
            total.set(total.get() + power)
        return Reduction("sum", FLOAT32).across_lanes(total.get())

    def _zero_if_nan(self, line: Pointer, total: Expr) -> Expr:
        """Returns what to divide by. The zeros still weigh the values, whose NaNs must show."""
        with when(is_nan(total)), loop(0, self.size("keys"), self.lanes) as n:
            (line + n).store(constant(0, FLOAT32.vector(self.lanes)))
        return where(is_nan(total), 1, total)

    def _weigh_values(self, first: Expr, count: Expr) -> None:
        size, tile, lanes = self.size, self.config.value_tile, self.lanes
        microkernel.fill_indirection(self.indirection, self.scores, size("pitch"), count)
        with loop(0, size("width"), tile.nr) as column, loop(0, count, tile.mr) as row:
            rows_of_a, panel = (
                IndirectRows(self.indirection + row, 0, 1, 0, size("keys")),
                self.values + column * size("keys"),
            )
            microkernel.call(tile, count - row, rows_of_a, panel, self.totals, False, constant(0))
            left = minimum(size("width") - column, tile.nr)
            with loop(0, minimum(count - row, tile.mr)) as n, loop(0, left, lanes) as start:
                spot = Spot(
                    self.head.moved("down", first + row + n),
                    column + start,
                    Lanes(lanes, 0, left - start),
                )
                self.result.store(
                    spot,
                    (self.totals + n * tile.nr + start).load(lanes) * self.reciprocals[row + n],
                )
