"""Attention for many rows, as two GEMMs.

A chunk has some rows of one head. It packs a block of keys and values, and then takes a few rows
at a time through both GEMMs and the softmax while their scores are in the cache.
"""

from typing import NamedTuple

from strida.backends.cpu.attention import masks
from strida.backends.cpu.attention.head import (
    KEY,
    QUERY,
    VALUE,
    Head,
    HeadConfig,
    Heads,
    SoftmaxState,
    softmax_lanes,
)
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.microkernel import IndirectRows, MicroTile
from strida.backends.cpu.gemm.packing import Submatrix, dense_axis, pack_panel
from strida.core.dims import larger, smaller
from strida.core.rounding import ceil_div, round_up
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, Variable, local_array, subnormals_as_zero
from strida.kernel.lang.types import FLOAT32, INT64
from strida.kernel.lang.values import Expr, constant, minimum, next_multiple, where
from strida.kernel.lib.axes import Cut, take_piece

ROWS = 24  # At a time. Every MR divides it.
KEYS = 256  # In a block.
# Each chunk packs all the keys and values, which takes as long as computing about 6 rows.
WANTED_CHUNKS, FEWEST_ROWS, MOST_ROWS = 8, 2 * ROWS, 16 * ROWS
UNCHECKED, FINITE, NOT_FINITE = range(3)


class Config(NamedTuple):
    head: HeadConfig
    key_tile: MicroTile
    value_tile: MicroTile
    dense_axes: tuple[str, str]  # Of the keys and of the values.


def plan(target: Target, heads: Heads, k: Strided, v: Strided) -> list[Launch]:
    depth, width = k.shape[-2], v.shape[-1]
    key_tile, value_tile = (MicroTile.of(target, FLOAT32, n) for n in (2**20, width))
    wanted = ceil_div(heads.rows * heads.number, WANTED_CHUNKS)
    rows = Cut.evenly(heads.rows, smaller(larger(wanted, FEWEST_ROWS), MOST_ROWS), ROWS)
    sizes = heads.sizes | rows.sizes("rows")
    elements = {
        "keys": KEYS * depth,
        "values": KEYS * round_up(width, value_tile.nr),
        "products": KEYS * ROWS,
        "weights": _pitch(key_tile) * ROWS,
        "state": SoftmaxState.elements(rows.piece, width, softmax_lanes(target), value_tile.nr),
    }
    scratch = lay_out_scratch(sizes, **{name: n * FLOAT32.bytes for name, n in elements.items()})
    axes = dense_axis(k.strides[-1], k.strides[-2]), dense_axis(v.strides[-1], v.strides[-2])
    config = Config(heads.config, key_tile, value_tile, axes)
    return [Launch(generate, config, sizes, heads.number * rows.pieces, scratch)]


def _pitch(key_tile: MicroTile) -> int:
    """From one row's weights to the next. A power of two would crowd a few sets of the cache."""
    return KEYS + key_tile.nr


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _Blocks(target, config, arguments, chunk).emit()


class _Blocks:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.config, self.size = target, config, arguments.size
        # The last rows come first, since under a causal mask they take longest.
        pieces = self.size("rows pieces")
        chunk += pieces - 1 - 2 * (chunk % pieces)
        self.first_row, stop, rest = take_piece(arguments, "rows", chunk)
        self.rows, self.head = stop - self.first_row, Head(target, config.head, arguments, rest)
        self.keys, self.values, self.products, self.weights, state = (
            arguments.room(name, FLOAT32)
            for name in ("keys", "values", "products", "weights", "state")
        )
        self.state = SoftmaxState(
            state,
            self.size("rows piece"),
            self.size("width"),
            self.head.lanes,
            config.value_tile.nr,
        )
        self.indirection = local_array(INT64.vector(2 * ROWS))
        self.block_is = Variable(INT64)

    def emit(self) -> None:
        with loop(0, self.rows) as slot:
            self.state.clear(slot)
        with loop(0, self.size("keys"), KEYS) as first:
            count = minimum(self.size("keys") - first, KEYS)
            self._pack_block(first, count)
            with loop(0, self.rows, ROWS) as slot:
                rows = minimum(self.rows - slot, ROWS)
                needed = self._needed_keys(slot, rows, first, count)
                with when(needed > 0):
                    self._multiply_by_keys(slot, rows, needed)
                    self._softmax(slot, rows, first, needed)
                    self._weigh_values(slot, rows, count, needed)
        with loop(0, self.rows) as slot:
            self.head.finish(self.first_row + slot, self.state, slot)

    def _pack_block(self, first: Expr, count: Expr) -> None:
        keys = self.head.start_of(KEY) + first * self.size(f"inner stride {KEY}")
        values = self.head.start_of(VALUE) + first * self.size(f"down stride {VALUE}")
        self._pack(KEY, keys, self.keys, self.size("depth"), count)
        self._pack(VALUE, values, self.values, count, self.size("width"))
        self.block_is.set(UNCHECKED)

    def _pack(
        self, operand: int, start: Pointer, panels: Pointer, depth: Expr, width: Expr
    ) -> None:
        along, deep = self.size(f"inner stride {operand}"), self.size(f"down stride {operand}")
        nr = (self.config.key_tile if operand == KEY else self.config.value_tile).nr
        axis = self.config.dense_axes[operand - KEY]
        with loop(0, width, nr) as column:
            source = Submatrix(start + column * along, axis, along, deep, width - column, depth)
            pack_panel(self.target, source, panels + column * depth, nr)

    def _needed_keys(self, slot: Expr, rows: Expr, first: Expr, count: Expr) -> Expr:
        """The block's last keys are left out if they are masked, unless they could bring a NaN."""
        if not masks.can_mask(self.head.scoring):
            return count
        unmasked = masks.unmasked_keys(self.head, self.first_row + slot, rows, first, count)
        with when((unmasked < count) & (self.block_is.get() == UNCHECKED)):
            lanes, key_nr = self.config.key_tile.lanes, self.config.key_tile.nr
            width = next_multiple(self.size("width"), self.config.value_tile.nr)
            keys = masks.is_finite(
                self.keys, next_multiple(count, key_nr) * self.size("depth"), lanes
            )
            values = masks.is_finite(self.values, count * width, lanes)
            self.block_is.set(where(keys & values, constant(FINITE), NOT_FINITE))
        return where(self.block_is.get() == FINITE, unmasked, count)

    def _multiply_by_keys(self, slot: Expr, rows: Expr, count: Expr) -> None:
        tile, depth = self.config.key_tile, self.size("depth")
        with loop(0, rows + 1) as n:
            position = self.head.position(self.first_row + slot + minimum(n, rows - 1))
            self.indirection[n] = self.head.start_of(QUERY, position).address.to(INT64)
        with subnormals_as_zero(), loop(0, count, tile.nr) as key, loop(0, rows, tile.mr) as n:
            a = IndirectRows(self.indirection + n, 0, 1, 0, depth)
            c = self.products + key * ROWS + n * tile.nr
            microkernel.call(tile, rows - n, a, self.keys + key * depth, c, False, constant(0))

    def _softmax(self, slot: Expr, rows: Expr, first: Expr, count: Expr) -> None:
        """In separate loops, so that the short dependent steps of several rows overlap."""
        nr, pitch = self.config.key_tile.nr, _pitch(self.config.key_tile)
        tops = local_array(FLOAT32.vector(ROWS))
        with loop(0, rows) as n:

            def products(key: Expr) -> Pointer:
                return self.products + n * nr + (key & -nr) * ROWS + (key & (nr - 1))

            row, line = self.first_row + slot + n, self.weights + n * pitch
            tops[n] = self.head.score(row, first, count, products, line)
        with subnormals_as_zero():  # The weights are an operand of the second product.
            with loop(0, rows) as n:
                tops[n] = self.state.raise_top(slot + n, tops[n])
            with loop(0, rows) as n:
                line, totals = self.weights + n * pitch, self.state.totals(slot + n)
                self.head.exponentiate(line, count, tops[n], totals)

    def _weigh_values(self, slot: Expr, rows: Expr, packed: Expr, count: Expr) -> None:
        tile, pitch = self.config.value_tile, constant(_pitch(self.config.key_tile))
        microkernel.fill_indirection(self.indirection, self.weights, pitch, rows)
        with (
            subnormals_as_zero(),
            loop(0, self.size("width"), tile.nr) as column,
            loop(0, rows, tile.mr) as n,
        ):
            a, panel = (
                IndirectRows(self.indirection + n, 0, 1, 0, count),
                self.values + column * packed,
            )
            sums = self.state.sums(slot + n, column)
            microkernel.call(tile, rows - n, a, panel, sums, True, constant(0))
