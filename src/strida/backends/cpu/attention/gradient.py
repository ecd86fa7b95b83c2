"""The gradients of attention by q, k and v, from scores that are computed again.

A chunk is one head, so no other adds to its gradients. It takes a few queries at a time through
five GEMMs, and holds only their rows of weights, so its scratch memory is linear in the keys.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from strida.backends.cpu.attention.head import each_vector, in_lanes
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.gemm import microkernel
from strida.backends.cpu.gemm.microkernel import IndirectRows, MicroTile
from strida.backends.cpu.gemm.packing import Submatrix, dense_axis, pack_panel
from strida.backends.cpu.loops.streams import Spot, Stream, walk_of
from strida.core.rounding import round_up
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch, lay_out_scratch
from strida.kernel.lang.control import loop, subroutine
from strida.kernel.lang.memory import Pointer, Variable, local_array, subnormals_as_zero
from strida.kernel.lang.types import FLOAT32, INT64
from strida.kernel.lang.values import (
    Expr,
    Index,
    as_expr,
    constant,
    minimum,
    multiply_add,
    next_multiple,
    where,
)
from strida.kernel.lib import maths
from strida.kernel.lib.attention import as_shift, higher, matrix_strides
from strida.kernel.lib.axes import Position, axes_of, describe, volume
from strida.kernel.lib.reductions import Reduction
from strida.ops.dot_product_attention import Causality

QUERIES = 96  # At a time. Every MR divides it.
DY, Q, K, V, BIAS = range(5)  # The results follow, with or without a bias.
SLICE = 256  # Along K, so that a panel's slice stays in the cache.


class Config(NamedTuple):
    is_causal: bool
    tile: MicroTile
    # Of dy, q, k and v: the dense axis with the features in the lanes, and with the steps in them.
    dense_axes: tuple[tuple[str, str], ...]
    walks: tuple[str, ...]  # Of the bias if there is one, and of the results.
    batch_axes: int


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], causality: Causality
) -> list[Launch]:
    arrays, (*stack, queries, width) = [*inputs, *outputs], inputs[DY].shape
    (keys, depth), rank = inputs[K].shape[-2:], len(stack) + 2
    tile = MicroTile.of(target, FLOAT32, depth)
    padded_keys, padded_depth, padded_width = (round_up(n, tile.nr) for n in (keys, depth, width))
    pitch = round_up(keys, 2 * tile.nr) + tile.nr  # An odd multiple spreads over the cache's sets.
    sizes = {"queries": queries, "keys": keys, "depth": depth, "width": width, "pitch": pitch}
    elements = {
        **{"keys across": padded_keys * depth, "values across": padded_keys * width},
        **{"keys": keys * padded_depth, "queries": QUERIES * padded_depth},
        **{"dy": QUERIES * padded_width, "dq": QUERIES * padded_depth},
        **{"dk": pitch * padded_depth, "dv": pitch * padded_width},
        **{"weights": QUERIES * pitch, "by scores": QUERIES * pitch, "products": QUERIES * pitch},
    }
    scratch = lay_out_scratch(sizes, **{name: n * FLOAT32.bytes for name, n in elements.items()})
    sizes |= matrix_strides(arrays, rank)
    batch = axes_of(inputs[DY].shape, arrays, range(len(stack)))
    config = Config(
        causality.is_causal,
        tile,
        tuple((dense_axis(*x.strides[:-3:-1]), dense_axis(*x.strides[-2:])) for x in inputs[:BIAS]),
        tuple(walk_of(rank, x.strides_in(rank)[-1]) for x in arrays[BIAS:]),
        describe(sizes, "batch", batch, len(arrays)),
    )
    return [Launch(generate, config, sizes, volume(batch), scratch)]


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    _Gradient(target, config, arguments, chunk).emit()


class _Matrix(NamedTuple):
    """The left operand of a GEMM, which is read in place."""

    start: Pointer
    down: Index
    along: Index
    rows: Expr
    depth: Expr


@subroutine
def _gemm(*numbers: Expr, tile: MicroTile) -> None:
    """C = A @ B, or C += A @ B. B and C lie in panels, of `b_rows` and `c_rows` rows."""
    a, b, c, down, along, rows, depth, columns, b_rows, c_rows, accumulates = numbers
    indirection = local_array(INT64.vector(2 * microkernel.LARGEST_MR))
    with (
        loop(0, depth, SLICE) as k,
        loop(0, columns, tile.nr) as column,
        loop(0, rows, tile.mr) as row,
    ):
        first = Pointer(a, FLOAT32) + row * down + k * along
        for n in range(tile.mr):
            indirection[n] = (first + minimum(n, rows - row - 1) * down).address.to(INT64)
        microkernel.inline(
            tile,
            rows - row,
            IndirectRows(indirection, 0, 1, 0, minimum(depth - k, SLICE)),
            Pointer(b, FLOAT32) + column * b_rows + k * tile.nr,
            Pointer(c, FLOAT32) + column * c_rows + row * tile.nr,
            (k > 0) | (accumulates != 0),
            along,
            unroll=2,
        )


class _Gradient:
    def __init__(self, target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
        self.target, self.config, self.arguments = target, config, arguments
        self.size, self.nr, self.lanes = arguments.size, config.tile.nr, config.tile.lanes
        self.head = Position(arguments).unravelled("batch", config.batch_axes, chunk)
        *self.bias, self.dq, self.dk, self.dv = (
            Stream(target, arguments, n, FLOAT32, walk) for n, walk in enumerate(config.walks, BIAS)
        )

    def _room(self, name: str) -> Pointer:
        return self.arguments.room(name, FLOAT32)

    def _steps(self, operand: int, first: Index, count: Expr, features: str) -> _Matrix:
        down, along = (self.size(f"{axis} stride {operand}") for axis in ("down", "inner"))
        start = self.arguments.buffer(operand, FLOAT32) + self.head.offset(operand) + first * down
        return _Matrix(start, down, along, count, self.size(features))

    def emit(self) -> None:
        keys, pitch = self.size("keys"), self.size("pitch")
        k, v = self._steps(K, 0, keys, "depth"), self._steps(V, 0, keys, "width")
        self._pack(K, k, "keys")
        self._pack(K, k, "keys across", is_transposed=True)
        self._pack(V, v, "values across", is_transposed=True)
        for name, features in (("dk", k.depth), ("dv", v.depth)):
            with loop(0, pitch * next_multiple(features, self.nr), self.nr) as n:
                (self._room(name) + n).store(constant(0, FLOAT32.vector(self.nr)))
        with subnormals_as_zero(), loop(0, self.size("queries"), QUERIES) as first:
            self._add_queries(first, minimum(self.size("queries") - first, QUERIES))
        self._unpack("dk", pitch, self.dk, 0, keys, k.depth)
        self._unpack("dv", pitch, self.dv, 0, keys, v.depth)

    def _add_queries(self, first: Expr, rows: Expr) -> None:
        q, dy = self._steps(Q, first, rows, "depth"), self._steps(DY, first, rows, "width")
        keys, pitch = self.size("keys"), self.size("pitch")
        seen = minimum(keys, first + QUERIES) if self.config.is_causal else keys
        self._multiply(q, "keys across", q.depth, seen, "products", QUERIES)
        with loop(0, rows) as row:
            self._softmax(first + row, row, seen)
        self._multiply(dy, "values across", dy.depth, seen, "products", QUERIES)
        with loop(0, rows) as row:
            self._softmax_gradient(row, seen)

        by_scores = _Matrix(self._room("by scores"), pitch, 1, rows, seen)
        self._multiply(by_scores, "keys", keys, q.depth, "dq", QUERIES)
        self._unpack("dq", QUERIES, self.dq, first, rows, q.depth)
        self._pack(Q, q, "queries")
        self._pack(DY, dy, "dy")
        for a, b, columns, c in (
            ("by scores", "queries", q.depth, "dk"),
            ("weights", "dy", dy.depth, "dv"),
        ):
            transposed = _Matrix(self._room(a), 1, pitch, seen, rows)
            self._multiply(transposed, b, rows, columns, c, pitch, accumulates=True)

    def _multiply(
        self,
        a: _Matrix,
        b: str,
        b_rows: Expr,
        columns: Expr,
        c: str,
        c_rows: Index,
        accumulates: bool = False,
    ) -> None:
        addresses = [x.address for x in (a.start, self._room(b), self._room(c))]
        numbers = map(as_expr, (*a[1:], columns, b_rows, c_rows, int(accumulates)))
        _gemm(*addresses, *numbers, tile=self.config.tile)

    def _pack(self, operand: int, x: _Matrix, room: str, is_transposed: bool = False) -> None:
        axis = self.config.dense_axes[operand][is_transposed]
        along, deep = map(as_expr, (x.down, x.along) if is_transposed else (x.along, x.down))
        width, depth = (x.rows, x.depth) if is_transposed else (x.depth, x.rows)
        with loop(0, width, self.nr) as column:
            source = Submatrix(x.start + column * along, axis, along, deep, width - column, depth)
            pack_panel(self.target, source, self._room(room) + column * depth, self.nr)

    def _in_panels(self, room: str, height: Index, row: Expr, column: Expr) -> Pointer:
        inside = column % self.nr
        return self._room(room) + (column - inside) * height + row * self.nr + inside

    def _unpack(
        self, room: str, height: Index, result: Stream, first: Index, rows: Expr, columns: Expr
    ) -> None:
        with loop(0, rows) as row:
            for column, lanes in each_vector(columns, self.lanes):
                vector = self._in_panels(room, height, row, column).load(self.lanes)
                result.store(Spot(self.head.moved("down", first + row), column, lanes), vector)

    def _products(self, row: Expr, count: Expr) -> Iterator[tuple[Expr, Lanes, Expr]]:
        for key, lanes in each_vector(count, self.lanes):
            yield key, lanes, self._in_panels("products", QUERIES, row, key).load(self.lanes)

    def _softmax(self, query: Expr, row: Expr, seen: Expr) -> None:
        line, vector = self._room("weights") + row * self.size("pitch"), FLOAT32.vector(self.lanes)
        count = minimum(seen, query + 1) if self.config.is_causal else seen
        largest, total = Variable(constant(-math.inf, vector)), Variable(constant(0, vector))
        for key, lanes, scores in self._products(row, count):
            for bias in self.bias:
                scores += bias.load(Spot(self.head.moved("down", query), key, lanes))
            (line + key).store(scores := in_lanes(lanes, scores, -math.inf))
            largest.set(higher(scores, largest.get()))
        shift = as_shift(Reduction("max", FLOAT32).across_lanes(largest.get()))
        with loop(0, count, self.lanes) as key:
            (line + key).store(
                power := maths.exp_of_negative((line + key).load(self.lanes) - shift)
            )
            total.set(total.get() + power)
        whole = Reduction("sum", FLOAT32).across_lanes(total.get())
        reciprocal = where(whole == 0, 0, 1 / whole)
        with loop(0, seen, self.lanes) as key:
            (line + key).store(where(key < count, (line + key).load(self.lanes) * reciprocal, 0))

    def _softmax_gradient(self, row: Expr, seen: Expr) -> None:
        weights, line = (self._room(x) + row * self.size("pitch") for x in ("weights", "by scores"))
        total = Variable(constant(0, FLOAT32.vector(self.lanes)))
        for key, _, by_weights in self._products(row, seen):
            total.set(multiply_add((weights + key).load(self.lanes), by_weights, total.get()))
        mean = Reduction("sum", FLOAT32).across_lanes(total.get())
        for key, _, by_weights in self._products(row, seen):
            (line + key).store((weights + key).load(self.lanes) * (by_weights - mean))
