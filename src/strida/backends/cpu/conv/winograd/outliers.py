"""Tells where Winograd's method would let a value spoil results whose windows do not hold it.

The method's rounding error follows the largest value under the whole square. A NaN, a fill value or
a hot pixel would reach every result of the square, so such a square is summed directly.
"""

import functools
import itertools
from collections.abc import Sequence

from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import INT32
from strida.kernel.lang.values import TRUE, Expr, any_lane, constant, maximum
from strida.kernel.lib.reductions import Reduction

# The largest value under a square may be 2^4 times the largest in each of its windows. The error is
# at most 3e-6 of the former times the sum of |w|, so it stays within 1e-4 of the latter.
MOST_DOUBLINGS = 4
FRACTION_BITS = 23


def peak(values: Sequence[Expr]) -> Expr:
    """The largest magnitude in each lane, as the bits of a float32.

    Integers are ordered as the floats are, with NaN above infinity, and are cheaper to compare.
    """
    return functools.reduce(maximum, [value.bits_as(INT32) & 0x7FFFFFFF for value in values])


class SquarePeaks:
    """The largest magnitudes over all channels: under a whole square, and in each of its *cores*.

    Each 2x2 block of results has a core of 2x2 pixels that lies in all four of its windows. So a
    core's peak is a lower bound for those windows' peaks, at a fraction of the cost.
    """

    def __init__(self, side: int, lanes: int) -> None:
        self.side, zero = side, constant(0, INT32.vector(lanes))
        self.whole = Variable(zero)
        self.cores = {
            block: Variable(zero) for block in itertools.product(range(0, side, 2), repeat=2)
        }

    def observe(self, patch: list[Expr]) -> None:
        others = dict(zip(itertools.product(range(self.side + 2), repeat=2), patch, strict=True))
        for (top, left), core in self.cores.items():
            own = [others.pop((top + h, left + w)) for h in (1, 2) for w in (1, 2)]
            core.set(maximum(core.get(), peak(own)))
        self.whole.set(maximum(self.whole.get(), peak(list(others.values()))))

    def have_outlier(self, rows: Expr, columns: Expr) -> Expr:
        """Only the first `rows` and `columns` of the results count."""
        cores = {block: core.get() for block, core in self.cores.items()}
        whole = functools.reduce(maximum, cores.values(), self.whole.get())
        least = Reduction("max", INT32).across_lanes(whole) - (MOST_DOUBLINGS << FRACTION_BITS)
        is_even = TRUE
        for (top, left), core in cores.items():
            is_even &= any_lane(core >= least) | (rows <= top) | (columns <= left)
        return ~is_even
