"""The rows of one head of keys and values, and their online softmax.

A *row* is one query of one of the heads that share these keys. The keys come in blocks. Each row
keeps its largest score so far, and its sums of weights and of weighted values relative to that,
which are scaled down whenever it rises ("Online normalizer calculation for softmax",
arXiv 1805.02867).
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.loops.streams import DENSE, Spot, Stream, walk_of
from strida.core.rounding import round_up
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer, Variable
from strida.kernel.lang.types import FLOAT32, INT32, Type
from strida.kernel.lang.values import Expr, Index, constant, multiply_add, next_multiple, where
from strida.kernel.lib import maths
from strida.kernel.lib.attention import as_shift, higher, matrix_strides
from strida.kernel.lib.axes import Axis, Position, axes_of, describe, stride_names, volume
from strida.kernel.lib.evaluation import Evaluation
from strida.kernel.lib.reductions import Reduction
from strida.ops.attention import Attention

QUERY, KEY, VALUE = range(3)  # Then come the further inputs of the scoring, and the result.


class HeadConfig(NamedTuple):
    attention: Attention
    walks: tuple[str, ...]  # Of the further inputs.
    batch_axes: int


class Heads(NamedTuple):
    """What a planner knows of all the heads of keys."""

    config: HeadConfig
    sizes: dict[str, int]
    number: int
    rows: int  # Of each.

    @classmethod
    def of(cls, arrays: Sequence[Strided], attention: Attention) -> "Heads":
        _, k, _, *others, y = arrays
        (depth, keys), (*stack, queries, width), rank = k.shape[-2:], y.shape, len(y.shape)
        batch = axes_of(y.shape, arrays, range(len(stack)))
        shares_keys = batch and not (batch[-1].strides[KEY] or batch[-1].strides[VALUE])
        group = batch.pop() if shares_keys else Axis(1, (0,) * len(arrays))
        sizes = {"depth": depth, "keys": keys, "width": width, "group": group.size}
        sizes.update(zip(stride_names("group", len(arrays)), group.strides, strict=True))
        sizes |= matrix_strides(arrays, rank)
        walks = tuple(walk_of(len(x.shape), x.strides_in(rank)[-1]) for x in others)
        config = HeadConfig(attention, walks, describe(sizes, "batch", batch, len(arrays)))
        return cls(config, sizes, volume(batch), queries * group.size)


def softmax_lanes(target: Target) -> int:
    """Two vectors at a time, so that their chains of dependent instructions overlap."""
    return 2 * target.vector_bits // FLOAT32.bits


def each_vector(count: Expr, lanes: int) -> Iterator[tuple[Expr, Lanes]]:
    """Emits its caller's body twice: in a loop over the whole vectors, and for a partial one."""
    whole = count - (count & (lanes - 1))
    with loop(0, whole, lanes) as start:
        yield start, Lanes(lanes)
    with when(whole < count):
        yield whole, Lanes(lanes, 0, count - whole)


def in_lanes(lanes: Lanes, vector: Expr, other: float) -> Expr:
    """The vector, with `other` in its inactive lanes."""
    if lanes.is_full:
        return vector.spread(lanes.width)
    is_active = constant(range(lanes.width), INT32) < lanes.bounds()[1].to(INT32)
    return where(is_active, vector, other)


class SoftmaxState:
    """The memory of the online softmax for some rows. Sums of values lie in panels of `nr`."""

    def __init__(self, memory: Pointer, rows: Expr, width: Expr, lanes: int, nr: int) -> None:
        self.rows, self.width, self.lanes, self.nr = rows, width, lanes, nr
        self._totals = memory  # A vector for each row, whose lanes are added last.
        self._sums = memory + rows * lanes
        self.tops = self._sums + rows * next_multiple(width, nr)

    @staticmethod
    def elements(rows: int, width: int, lanes: int, nr: int) -> int:
        return round_up(rows * (lanes + round_up(width, nr) + 1), lanes)

    def totals(self, row: Index) -> Pointer:
        return self._totals + row * self.lanes

    def sums(self, row: Index, column: Index) -> Pointer:
        """`column` is the first of a panel."""
        return self._sums + (column * self.rows + row * self.nr)

    def parts(self, row: Expr) -> Iterator[tuple[Pointer, int]]:
        """Emits its caller's body for all that scales with a row's top, as places and lengths."""
        yield self.totals(row), self.lanes
        with loop(0, self.width, self.nr) as column:
            yield self.sums(row, column), self.nr

    def clear(self, row: Expr) -> None:
        self.tops[row] = -math.inf
        for place, length in self.parts(row):
            place.store(constant(0, FLOAT32.vector(length)))

    def raise_top(self, row: Expr, candidate: Expr) -> Expr:
        """Returns the shift that the row's weights now have."""
        old = self.tops[row]
        self.tops[row] = top = higher(candidate, old)
        with when(old > -math.inf):
            factor = maths.exp_of_negative(old - top)
            for place, length in self.parts(row):
                place.store(place.load(length) * factor)
        return as_shift(top)

    def absorb(self, row: Expr, distance: Expr) -> None:
        """Adds the row's state for other keys, which lies this many elements further on."""
        top = self.tops[row + distance]
        factor = maths.exp_of_negative(top - self.raise_top(row, top))
        for place, length in self.parts(row):
            place.store(multiply_add((place + distance).load(length), factor, place.load(length)))


class Head:
    def __init__(
        self, target: Target, config: HeadConfig, arguments: Arguments, number: Expr
    ) -> None:
        self.arguments, self.size, self.lanes = arguments, arguments.size, softmax_lanes(target)
        self.scoring, self._zeroes_nan_rows = config.attention
        self._corner = Position(arguments).unravelled("batch", config.batch_axes, number)
        pairs = enumerate(zip(self.scoring.inputs[1:], config.walks, strict=True), VALUE + 1)
        self._others = [Stream(target, arguments, n, Type.of(t), walk) for n, (t, walk) in pairs]
        self._result = Stream(target, arguments, VALUE + 1 + len(self._others), FLOAT32, DENSE)

    def position(self, row: Expr) -> Position:
        """The heads of a group alternate, so that neighbouring rows have similar masks."""
        query, member = self.arguments.divided(row, "group")
        return self._corner.moved("down", query).moved("group", member)

    def start_of(self, operand: int, position: Position | None = None) -> Pointer:
        return self.arguments.buffer(operand, FLOAT32) + (position or self._corner).offset(operand)

    def evaluation(self, spot: Spot, product: Expr | None = None) -> Evaluation:
        """The scoring of one vector of a row."""

        def fetch(number: int) -> Expr | None:
            if number == 0:
                return product
            return self._others[number - 1].load(spot) if number <= len(self._others) else None

        return Evaluation(self.scoring, fetch)

    def score(
        self,
        row: Expr,
        first: Expr,
        count: Expr,
        products: Callable[[Expr], Pointer],
        line: Pointer,
    ) -> Expr:
        """Fills a line with a row's scores for `count` keys, and returns the largest."""
        position, largest = self.position(row), Variable(FLOAT32.vector(self.lanes))
        largest.set(-math.inf)
        for n, lanes in each_vector(count, self.lanes):
            values = self.evaluation(Spot(position, first + n, lanes), products(n).load(self.lanes))
            (line + n).store(scores := in_lanes(lanes, values[self.scoring.outputs[0]], -math.inf))
            largest.set(higher(scores, largest.get()))
        return Reduction("max", FLOAT32).across_lanes(largest.get())

    def exponentiate(self, line: Pointer, count: Expr, shift: Expr, totals: Pointer) -> None:
        """The weights add up to less than 1, so the sums of values cannot overflow."""
        total, share = Variable(totals.load(self.lanes)), 0.5 / self.size("keys").to(FLOAT32)
        with loop(0, count, self.lanes) as n:
            power = maths.exp_of_negative((line + n).load(self.lanes) - shift) * share
            (line + n).store(power)
            total.set(total.get() + power)
        totals.store(total.get())

    def finish(self, row: Expr, state: SoftmaxState, slot: Expr) -> None:
        """Writes a row of the result. One whose keys are all masked has 0 / 0."""
        position = self.position(row)
        total = Reduction("sum", FLOAT32).across_lanes(state.totals(slot).load(self.lanes))
        with when((total > 0) | (not self._zeroes_nan_rows), likely=True):
            lanes, reciprocal = self.lanes // 2, 1 / total
            for column, active in each_vector(self.size("width"), lanes):
                sums = state.sums(slot, column - column % state.nr) + column % state.nr
                self._result.store(Spot(position, column, active), sums.load(lanes) * reciprocal)
        with otherwise():
            self._finish_with_zero_weights(position)

    def _finish_with_zero_weights(self, position: Position) -> None:
        """The zeros still weigh the values, whose NaNs must show."""
        down, along = (self.size(f"{axis} stride {VALUE}") for axis in ("down", "inner"))
        with loop(0, self.size("width")) as column:
            self._result.pointer(Spot(position, column)).store(0)
        with loop(0, self.size("keys")) as key, loop(0, self.size("width")) as column:
            place = self._result.pointer(Spot(position, column))
            place.store(place.load() + self.start_of(VALUE)[key * down + column * along] * 0)
