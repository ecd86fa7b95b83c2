"""Fused attention, tiled so that no score leaves the block (FlashAttention, arXiv 2205.14135).

A block has 64 queries of one head, and takes the keys 64 at a time. It multiplies them with the
queries, turns the scores into weights in shared memory, and multiplies the values with those. Each
query keeps its largest score so far, and its sums are scaled down whenever that rises.

Both products have the queries as their operand B, so a thread's vectors run across its queries.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import (
    GpuArguments,
    barrier,
    launch_of,
    shared_array,
    thread,
)
from strida.backends.gpu.codegen.dialects import THREADS
from strida.backends.gpu.kernels.accessors import (
    REPEATED,
    Accessor,
    AccessorConfig,
    joined,
    lane_of,
)
from strida.backends.gpu.kernels.gemm import few_rows
from strida.backends.gpu.kernels.gemm.product import Line, Loading
from strida.backends.gpu.kernels.gemm.slices import (
    PATCH,
    Panel,
    Side,
    StreamedPanel,
    multiply_slices,
    zero_totals,
)
from strida.backends.gpu.target import GpuTarget
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import FLOAT32, Type
from strida.kernel.lang.values import Expr, constant, is_nan, minimum, where
from strida.kernel.lib import maths
from strida.kernel.lib.attention import as_shift, higher, matrix_strides
from strida.kernel.lib.axes import Position, axes_of, describe, volume
from strida.kernel.lib.evaluation import Evaluation
from strida.ops.attention import Attention

QUERY, KEY, VALUE = range(3)  # Then come the further inputs of the scoring, and the result.
SIDE = Side(16, 1)  # Of the queries, and of the keys.
WIDE = Side(16, 2)  # Of the values. Any that are wider are shared out among blocks.
# For each operand, the axis of its lines, and the one that its product sums over.
AXES = {QUERY: ("down", "inner"), KEY: ("inner", "down"), VALUE: ("inner", "down")}


class Config(NamedTuple):
    attention: Attention
    accessors: tuple[AccessorConfig, ...]
    are_deep: tuple[bool, ...]
    values: Side
    batch_axes: int


def plan(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], attention: Attention
) -> list[Launch] | None:
    """A few queries would leave most of a tile idle, and their scores cost little to store."""
    (_, k, *_), (y,), arrays = inputs, outputs, [*inputs, *outputs]
    (depth, keys), (*stack, queries, width) = k.shape[-2:], y.shape
    if queries <= few_rows.MOST_ROWS or depth == 0 or keys == 0:
        return None
    values = SIDE if width <= SIDE.length else WIDE
    batch = axes_of(y.shape, arrays, range(len(stack)))
    sizes = {"queries": queries, "keys": keys, "depth": depth, "width": width}
    sizes |= {"tiles down": ceil_div(queries, SIDE.length)}
    sizes |= {"tiles across": ceil_div(width, values.length)} | matrix_strides(arrays, len(y.shape))
    are_deep = tuple(sizes[f"{summed} stride {n}"] == 1 for n, (_, summed) in AXES.items())
    accessors = [
        _operand(arrays[n].with_rank(len(y.shape)), AXES[n][are_deep[n]], side)
        for n, side in enumerate((SIDE, SIDE, values))
    ]
    accessors += [AccessorConfig(Type.of(x.dtype), 1, REPEATED) for x in arrays[VALUE + 1 :]]
    batch_axes = describe(sizes, "batch", batch, len(arrays))
    config = Config(attention, tuple(accessors), are_deep, values, batch_axes)
    blocks = volume(batch) * sizes["tiles down"] * sizes["tiles across"]
    return [launch_of(generate, config, sizes, blocks * THREADS, arrays)]


def _operand(x: Strided, lane_axis: str, side: Side) -> AccessorConfig:
    axis, strides = -1 if lane_axis == "inner" else -2, list(x.strides_in(len(x.shape)))
    step = strides.pop(axis)
    return AccessorConfig.widest(FLOAT32, side.most_lanes, x.shape[axis], step, strides)


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    _AttentionTile(config, arguments, block).emit()


class _AttentionTile:
    def __init__(self, config: Config, arguments: GpuArguments, block: Expr) -> None:
        self.config, self.size = config, arguments.size
        self.accessors = [Accessor(arguments, n, each) for n, each in enumerate(config.accessors)]
        rest, across = arguments.divided(block, "tiles across")
        batch, down = arguments.divided(rest, "tiles down")
        self.head = Position(arguments).unravelled("batch", config.batch_axes, batch)
        self.first_query, self.first_column = down * SIDE.length, across * config.values.length
        # Where the thread's patches start: among the queries, and among the keys or the columns.
        self.own_query = thread() // SIDE.threads * PATCH
        self.own_other = thread() % SIDE.threads * PATCH
        self.query_room = shared_array(FLOAT32, SIDE.room)
        self.other_room = shared_array(FLOAT32, config.values.room)
        self.weights = shared_array(FLOAT32, SIDE.length * SIDE.pitch)
        self.top = Variable(constant(-math.inf, FLOAT32.vector(PATCH)))
        self.total = Variable(constant(0, FLOAT32.vector(PATCH)))  # Of this thread's weights.
        self.sums = zero_totals(config.values, SIDE, FLOAT32)

    def emit(self) -> None:
        keys = self.size("keys")
        with loop(0, keys, SIDE.length) as first:
            self._weigh(self._scores(first))
            values = self._streamed(VALUE, self.config.values, self.first_column, "width")
            weights = Panel(self.weights, SIDE, self.own_query)
            multiply_slices(values, weights, self.sums, first, minimum(first + SIDE.length, keys))
        self._finish()

    def _streamed(self, operand: int, side: Side, first: Expr, lines: str) -> Panel:
        accessor, (across, summed) = self.accessors[operand], AXES[operand]

        def line(index: Expr) -> Line:
            return lambda k: accessor.load(self.head.moved(across, index).moved(summed, k))

        room, own = (self.query_room, self.own_query)
        if operand != QUERY:
            room, own = self.other_room, self.own_other
        loading = Loading(self.config.are_deep[operand], accessor.config.lanes)
        return StreamedPanel(room, side, own).streaming(loading, line, first, self.size(lines))

    def _scores(self, first: Expr) -> list[Expr]:
        """For each of the thread's keys. One past the last is masked."""
        keys = self._streamed(KEY, SIDE, first, "keys")
        queries = self._streamed(QUERY, SIDE, self.first_query, "queries")
        products = zero_totals(SIDE, SIDE, FLOAT32)
        multiply_slices(keys, queries, products, constant(0), self.size("depth"))
        scores = []
        for n, product in enumerate(products):
            key = first + self.own_other + n
            score = self._score(product.get(), minimum(key, self.size("keys") - 1))
            scores.append(where(key < self.size("keys"), score, -math.inf))
        return scores

    def _score(self, product: Expr, key: Expr) -> Expr:
        scoring, last = self.config.attention.scoring, self.size("queries") - 1
        queries = [minimum(self.first_query + self.own_query + n, last) for n in range(PATCH)]
        places = [self.head.moved("down", query).moved("inner", key) for query in queries]

        def fetch(number: int) -> Expr | None:
            if not 0 < number < len(scoring.inputs):
                return None if number else product
            return joined([self.accessors[VALUE + number].load(place) for place in places])

        return Evaluation(scoring, fetch)[scoring.outputs[0]].spread(PATCH)

    def _weigh(self, scores: Sequence[Expr]) -> None:
        """The step of the online softmax. The weights add up to under 1, so no sum overflows."""
        own_top = old = self.top.get()
        for score in scores:
            own_top = higher(score, own_top)
        self.top.set(top := self._across_threads(own_top, higher))
        factor = maths.exp_of_negative(old - as_shift(top))
        for each in self.sums:
            each.set(each.get() * self._for_values(factor))
        total, share = self.total.get() * factor, 0.5 / self.size("keys").to(FLOAT32)
        for n, score in enumerate(scores):
            weight = maths.exp_of_negative(score - as_shift(top)) * share
            self._row_of_weights(self.own_other + n).store(self._for_values(weight))
            total += weight
        self.total.set(total)

    def _for_values(self, weight: Expr) -> Expr:
        """A row that is to be cleared must still show which of the values are not finite."""
        return where(is_nan(weight), 0, weight) if self.config.attention.zeroes_nan_rows else weight

    def _row_of_weights(self, key: Expr | int) -> Pointer:
        return self.weights + (key * SIDE.pitch + self.own_query)

    def _across_threads(self, own: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combine the vectors of the threads that have the same queries, in the weights' room."""
        self._row_of_weights(self.own_other // PATCH).store(own)
        barrier()
        result = self._row_of_weights(0).load(PATCH)
        for other in range(1, SIDE.threads):
            result = combine(self._row_of_weights(other).load(PATCH), result)
        barrier()
        return result

    def _finish(self) -> None:
        """A query whose keys are all masked has 0 / 0."""
        total = self._across_threads(self.total.get(), lambda a, b: a + b)
        scale = 1 / total
        if self.config.attention.zeroes_nan_rows:
            scale = where(total > 0, scale, 0)
        for number, each in enumerate(self.sums):
            column = self.first_column + self.config.values.line_of(self.own_other, number)
            results = each.get() * scale
            for n in range(PATCH):
                query = self.first_query + self.own_query + n
                with when((query < self.size("queries")) & (column < self.size("width"))):
                    place = self.head.moved("down", query).moved("inner", column)
                    self.accessors[-1].store(place, lane_of(results, n))
