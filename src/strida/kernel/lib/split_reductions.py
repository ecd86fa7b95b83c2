"""Reductions that are split among chunks, for when there are too few results to share out.

A first launch writes each part's partial results to the workspace, and a second combines them.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from strida.core.dtypes import DType
from strida.core.rounding import CACHE_LINE, round_up
from strida.core.spec import Spec, Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lib.axes import loop_order
from strida.ops import traits
from strida.ops.computation import Computation, LoopFusion

WIDEST_ELEMENT = 8


class SplitReduction:
    """The two loops that a split reduction becomes, and the buffers of their launches."""

    def __init__(
        self, loop: LoopFusion, inputs: Sequence[Strided], outputs: Sequence[Strided]
    ) -> None:
        self.loop, self.arrays, self.halves = loop, [*inputs, *outputs], _halves(loop.computation)
        self.shape = tuple(1 if axis in loop.axes else size for axis, size in enumerate(loop.shape))
        self.results = math.prod(self.shape)  # Which is also the step from one part to the next.
        order = tuple(loop_order(loop.shape, self.arrays))
        self.partials = [Strided.dense(Spec(self.shape, t), order) for t in self.halves.partials]
        self.given = [*range(len(inputs)), *(len(inputs) + n for n in self.halves.first_outputs)]

    def first(self) -> tuple[list[Strided], LoopFusion]:
        """The arrays and the loop that compute the partial results."""
        arrays = [*(self.arrays[n] for n in self.given), *self.partials]
        return arrays, self.loop._replace(computation=self.halves.first)

    def second(self, parts: int) -> tuple[list[Strided], LoopFusion]:
        """The arrays and the loop that combine the partial results, and compute what follows."""
        shape = (parts, *self.shape)
        stacked = [Strided(shape, p.dtype, (self.results, *p.strides)) for p in self.partials]
        arrays = [*stacked, *(self.arrays[n] for n in self.halves.second_arrays)]
        return arrays, LoopFusion(self.halves.second, shape, (0,))

    def bound(self, first: Launch, second: Launch, parts: int) -> list[Launch]:
        """The two launches, with their buffers assigned."""
        room = round_up(parts * self.results * WIDEST_ELEMENT, CACHE_LINE)
        workspace = [(len(self.arrays), n * room) for n in range(len(self.partials))]
        buffers = (*((n, 0) for n in self.given), *workspace)
        return [
            first._replace(buffers=buffers, workspace_bytes=room * len(workspace)),
            second._replace(buffers=(*workspace, *((n, 0) for n in self.halves.second_arrays))),
        ]


class _Halves(NamedTuple):
    """A computation, cut in two at its reductions."""

    first: Computation
    # The positions of the original outputs that the first half writes. The partial results follow.
    first_outputs: list[int]
    partials: list[DType]
    second: Computation
    # The positions of the original inputs and outputs that the second half takes. They follow the
    # partial results.
    second_arrays: list[int]


@functools.lru_cache(1024)
def _halves(whole: Computation) -> _Halves:
    count = len(whole.inputs)
    terms = {n: term for n, term in enumerate(whole.terms, count) if term.is_reduced}
    reductions = [n for n, term in terms.items() if term.op in traits.REDUCTION]
    early = [place for place, n in enumerate(whole.outputs) if n not in terms]
    late = [place for place, n in enumerate(whole.outputs) if n in terms]
    first = whole._replace(outputs=(*(whole.outputs[place] for place in early), *reductions))

    read = {
        operand for n, term in terms.items() if n not in reductions for operand in term.operands
    }
    inputs = sorted(n for n in read if n < count)
    # The second half's inputs are the partial results and then these inputs. Its terms are numbered
    # after them.
    numbers = {old: new for new, old in enumerate([*inputs, *terms], len(reductions))}
    later = [
        term._replace(
            operands=(reductions.index(n),)
            if n in reductions
            else tuple(numbers[m] for m in term.operands)
        )
        for n, term in terms.items()
    ]
    partials = [terms[n].dtype for n in reductions]
    second = Computation(
        (*partials, *(whole.inputs[n] for n in inputs)),
        tuple(later),
        tuple(numbers[whole.outputs[place]] for place in late),
        tuple(numbers[n] for n in whole.counters if n in inputs),
    )
    return _Halves(first, early, partials, second, inputs + [count + place for place in late])
