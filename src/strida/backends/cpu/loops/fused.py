"""Plans a fused loop: its schedule, its chunks, and a second launch if a reduction is split.

Chunks never depend on the number of threads, so neither does the order of a sum.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.loops import across, along, transposing
from strida.backends.cpu.loops.body import Config
from strida.backends.cpu.loops.streams import STRIDED, walk_of
from strida.backends.cpu.pooling.views import SMALLEST_UNCACHED_BYTES
from strida.core.dims import is_surely_same, larger, smaller
from strida.core.rounding import CACHE_LINE
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.types import Type
from strida.kernel.lib import evaluation
from strida.kernel.lib.axes import Axis, Cut, axes_of, describe, loop_order, stride_names, volume
from strida.kernel.lib.split_reductions import SplitReduction
from strida.kernel.lib.stages import stages_of
from strida.ops import traits
from strida.ops.computation import Computation, LoopFusion
from strida.runtime.thread_pool import MOST_CHUNKS


class Choice(NamedTuple):
    # A chunk's work, counted in elements that are loaded or stored. Its arithmetic counts too.
    chunk_work: int = 2**15
    may_bypass_cache: bool = True


CHOICES = (Choice(), Choice(2**13), Choice(2**17), Choice(may_bypass_cache=False))

INSTRUCTIONS_PER_ACCESS = 6
WANTED_CHUNKS = 64
# With fewer rows than this, long rows are split among chunks.
FEWEST_ROWS = 8
SHORTEST_ROW = 4
# Where an array is transposed against the loop order, a chunk is a tile this wide, which stays in
# the cache.
TILE_WIDTH = 32
# Each part of a split reduction across lines writes one line of partial results, so it should read
# at least this many.
FEWEST_LINES = 128


def plan(
    target: Target,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    loop: LoopFusion,
    choice: Choice = CHOICES[0],
    may_split_reductions: bool = True,
) -> list[Launch]:
    if len(inputs) == 1 and (launch := transposing.plan(target, [*inputs, *outputs], loop)):
        return [launch]
    nest = _LoopNest(
        target, [*inputs, *outputs], loop, choice, None if may_split_reductions else False
    )
    if not nest.is_split:
        return [nest.launch()]
    return _in_two_launches(nest, SplitReduction(loop, inputs, outputs))


class _Traits(NamedTuple):
    lanes: int
    unroll: int
    work: int  # For each element.
    stages: int
    has_reductions: bool


@functools.lru_cache(4096)
def _traits(vector_bits: int, computation: Computation) -> _Traits:
    stages, cost = stages_of(computation), evaluation.cost(computation)
    swept = [computation.dtype(n) for stage in stages for n in (*stage.inputs, *stage.reductions)]
    swept += [term.dtype for term in computation.terms if not term.is_reduced]
    lanes = vector_bits // max(Type.of(dtype).computed.bits for dtype in swept)
    # Each step of a reduction waits for the one before, so a cheap loop is unrolled over several
    # accumulators. Terms that are computed once per row, such as the root of its variance, do not
    # hide that latency, and so are not counted.
    swept_terms = tuple(
        term for term in computation.terms if term.op in traits.REDUCTION or not term.is_reduced
    )
    swept_cost = evaluation.cost(computation._replace(terms=swept_terms))
    unroll = 4 if swept_cost <= 4 else 2 if swept_cost <= 16 else 1
    accesses = min(len(computation.inputs), 3) + len(computation.outputs)
    work = accesses + cost // INSTRUCTIONS_PER_ACCESS
    return _Traits(lanes, unroll, work, len(stages), any(stage.reductions for stage in stages))


class _LoopNest:
    """The loops: kept axes outside, reduced axes within them, and a vectorised inner axis."""

    def __init__(
        self,
        target: Target,
        arrays: Sequence[Strided],
        loop: LoopFusion,
        choice: Choice,
        is_split: bool | None = None,
    ) -> None:
        self.target, self.arrays, self.loop, self.choice = target, arrays, loop, choice
        self.traits = _traits(target.vector_bits, loop.computation)
        axes = axes_of(loop.shape, arrays, loop_order(loop.shape, arrays), loop.axes)
        # Stages need a whole row at a time, which only vectors along the row give.
        candidates = [
            n for n, axis in enumerate(axes) if axis.is_reduced or self.traits.stages == 1
        ]
        if self.traits.stages == 1 and len(axes) > 1 and _is_short_reduction(*axes[-2:]):
            candidates.pop()
        self.inner = axes.pop(candidates[-1]) if axes else Axis(1, (1,) * len(arrays))
        self.kept = [axis for axis in axes if not axis.is_reduced]
        self.reduced = [axis for axis in axes if axis.is_reduced]
        self.is_across = bool(self.reduced) and not self.inner.is_reduced
        self.walks = tuple(
            [
                walk_of(len(a.shape), step)
                for a, step in zip(arrays, self.inner.strides, strict=True)
            ]
        )
        self.is_split = self._splits_reductions() if is_split is None else is_split
        self.cuts = self._cuts()

    def _elements_per_chunk(self) -> int:
        total = volume(self.kept) * volume(self.reduced) * self.inner.size
        least = larger(self.choice.chunk_work // self.traits.work, total * 2**8 // MOST_CHUNKS)
        return larger(least, smaller(total // WANTED_CHUNKS, 4 * least))

    def _splits_reductions(self) -> bool:
        """Whether several chunks share each reduction, so that a second launch must combine them.

        Where possible this depends on the kind of reduction and not on its size, so that a new size
        needs no new kernel.
        """
        if self.traits.stages > 1 or not self.traits.has_reductions:
            return False
        rows = volume(self.kept)
        if self.is_across:
            return rows * self.inner.size < FEWEST_ROWS * across.WIDEST_PIECE
        is_long = volume(self.reduced) * self.inner.size > 4 * self._elements_per_chunk()
        return len(self.loop.axes) == len(self.loop.shape) or (rows < FEWEST_ROWS and is_long)

    def _cuts(self) -> dict[str, Cut]:
        budget, length, lines = self._elements_per_chunk(), self.inner.size, volume(self.reduced)
        if self.is_across:
            width = across.WIDEST_PIECE
        elif self.loop.axes and not self.is_split:
            width = length
        else:
            width = TILE_WIDTH if STRIDED in self.walks and self._runs_across() else budget
        multiple = TILE_WIDTH if is_surely_same(width, TILE_WIDTH) else CACHE_LINE
        inner = Cut.evenly(length, width, multiple)
        budget //= smaller(inner.piece, length)
        most_lines = larger(budget, FEWEST_LINES if self.is_across else 1)
        reduced = Cut.evenly(lines, most_lines if self.is_split else lines)
        kept = Cut.evenly(volume(self.kept), budget // reduced.piece)
        return {"inner": inner, "reduced": reduced, "kept": kept}

    def _runs_across(self) -> bool:
        outer = self.kept[-1].strides if self.kept and not self.loop.axes else ()
        return any(0 < abs(a) < abs(b) for a, b in zip(outer, self.inner.strides, strict=False))

    @property
    def parts(self) -> int:
        """How many chunks share each reduction."""
        return self.cuts["reduced"].pieces * (1 if self.is_across else self.cuts["inner"].pieces)

    def reduce_only(self, count: int) -> None:
        """Reduce only the first `count` positions of the one reduced axis."""
        name = "reduced" if self.is_across else "inner"
        self.cuts[name] = Cut(count, self.cuts[name].piece)

    def launch(self, part_stride: int = 0) -> Launch:
        count = len(self.arrays)
        sizes: dict[str, int] = {}
        for name, cut in self.cuts.items():
            sizes |= cut.sizes(name)
        sizes.update(zip(stride_names("inner", count), self.inner.strides, strict=True))
        sizes.update(dict.fromkeys(stride_names("part", count), part_stride))
        traffic = sum([array.spec.nbytes for array in self.arrays])
        config = Config(
            self.loop.computation,
            self.walks,
            describe(sizes, "kept", self.kept, count),
            describe(sizes, "reduced", self.reduced, count) if self.reduced else 0,
            self.traits.lanes,
            self.traits.unroll,
            self.choice.may_bypass_cache and traffic >= SMALLEST_UNCACHED_BYTES,
        )
        chunks = self.cuts["inner"].pieces * self.cuts["reduced"].pieces * self.cuts["kept"].pieces
        if self.is_across:
            return Launch(across.generate, config, sizes, chunks, across.scratch_bytes(config))
        scratch, more = along.scratch_bytes(config, volume(self.reduced), self.inner.size)
        return Launch(along.generate, config, sizes | more, chunks, scratch)


def _is_short_reduction(outer: Axis, inner: Axis) -> bool:
    """Whether the inner axis is a reduction too short to fill a vector, such as over colours."""
    return inner.is_reduced and not outer.is_reduced and inner.size <= SHORTEST_ROW < outer.size


def _in_two_launches(nest: _LoopNest, split: SplitReduction) -> list[Launch]:
    partial = _LoopNest(nest.target, *split.first(), nest.choice, is_split=True)
    # A single part is laid out as two would be, so that one kernel joins any number.
    parts = larger(partial.parts, 2)
    joining = _LoopNest(nest.target, *split.second(parts), nest.choice, is_split=False)
    joining.reduce_only(partial.parts)
    return split.bound(partial.launch(part_stride=split.results), joining.launch(), parts)
