"""The kernels of fused loops.

In a map, each thread computes a few elements. In a reduction, a team of threads computes each
result.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import Accessor, AccessorConfig, lanes_for, own_index
from strida.backends.gpu.kernels.teams import Team, TeamConfig
from strida.backends.gpu.target import GpuTarget
from strida.core.dims import is_surely_same, larger, smaller
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, minimum, where
from strida.kernel.lib import scalar
from strida.kernel.lib.axes import (
    Axis,
    Position,
    axes_of,
    describe,
    loop_order,
    stride_names,
    volume,
)
from strida.kernel.lib.evaluation import Evaluation
from strida.kernel.lib.split_reductions import SplitReduction
from strida.kernel.lib.stages import Stage, reduction_of, stages_of
from strida.ops.computation import Computation, LoopFusion

# A reduction is cut into parts only while each thread is left with this many iterations.
FEWEST_ITERATIONS_IN_A_PART = 16
MOST_PARTS = 1024


class Config(NamedTuple):
    computation: Computation
    accessors: tuple[AccessorConfig, ...]  # For each input, then each output.
    kept_axes: int
    reduced_axes: int
    team: TeamConfig


def plan(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], loop: LoopFusion
) -> list[Launch]:
    mapping = _ThreadMapping(target, [*inputs, *outputs], loop)
    if (parts := mapping.wanted_parts()) == 1:
        return [mapping.launch()]
    split = SplitReduction(loop, inputs, outputs)
    first = _ThreadMapping(target, *split.first()).launch(parts, split.results)
    return split.bound(first, _ThreadMapping(target, *split.second(parts)).launch(), parts)


class _ThreadMapping:
    """How a loop's axes are divided among lanes, threads and teams."""

    def __init__(self, target: GpuTarget, arrays: Sequence[Strided], loop: LoopFusion) -> None:
        self.target, self.arrays, self.computation = target, arrays, loop.computation
        axes = axes_of(loop.shape, arrays, loop_order(loop.shape, arrays), loop.axes)
        *outer, self.inner = axes or [Axis(1, (0,) * len(arrays))]
        self.outer, is_across = outer, bool(loop.axes) and not self.inner.is_reduced
        whole = [x for x in arrays if is_surely_same(x.shape, loop.shape)]
        itemsize = max([x.dtype.itemsize for x in whole], default=8)
        self.lanes = 1 if is_across else lanes_for(self.inner.size, itemsize)
        strides = tuple(stride * self.lanes for stride in self.inner.strides)
        axes = [*outer, Axis(self.inner.size // self.lanes, strides, self.inner.is_reduced)]
        self.kept = [axis for axis in axes if not axis.is_reduced]
        self.reduced = [axis for axis in axes if axis.is_reduced]
        self.team = TeamConfig.of(target, volume(self.kept), volume(self.reduced), is_across)

    def wanted_parts(self) -> int:
        if not self.reduced or len(stages_of(self.computation)) > 1:
            return 1
        iterations = volume(self.reduced) // self.team.size
        idle = self.target.wanted_threads // (volume(self.kept) * self.team.size)
        return larger(smaller(iterations // FEWEST_ITERATIONS_IN_A_PART, idle, MOST_PARTS), 1)

    def launch(self, parts: int = 1, part_stride: int = 0) -> Launch:
        count, rows, length = len(self.arrays), volume(self.kept), volume(self.reduced)
        sizes = {"threads": rows * parts, "rows": rows, "length": length}
        sizes["piece"] = ceil_div(length, parts)
        sizes.update(zip(stride_names("lane", count), self.inner.strides, strict=True))
        sizes.update(dict.fromkeys(stride_names("part", count), part_stride))
        config = Config(
            self.computation,
            tuple(map(self._accessor, range(count))),
            describe(sizes, "kept", self.kept, count),
            describe(sizes, "reduced", self.reduced, count) if self.reduced else 0,
            self.team,
        )
        generator = generate_reduction if self.reduced else generate_map
        return launch_of(generator, config, sizes, rows * parts * self.team.size, self.arrays)

    def _accessor(self, n: int) -> AccessorConfig:
        element_type, others = (
            Type.of(self.arrays[n].dtype),
            [axis.strides[n] for axis in self.outer],
        )
        config = AccessorConfig.of(element_type, self.lanes, self.inner.strides[n], others)
        return config._replace(is_counter=n in self.computation.counters)


class _ThreadBody:
    def __init__(self, config: Config, arguments: GpuArguments) -> None:
        self.computation, count = config.computation, len(config.computation.inputs)
        accessors = [Accessor(arguments, n, each) for n, each in enumerate(config.accessors)]
        self.inputs, self.outputs = accessors[:count], accessors[count:]

    def at(self, position: Position, known: dict[int, Expr]) -> Evaluation:
        def fetch(number: int) -> Expr | None:
            return self.inputs[number].load(position) if number < len(self.inputs) else None

        return Evaluation(self.computation, fetch, known)

    def store(self, places: Sequence[int], position: Position, values: Evaluation) -> None:
        stored = [values.stored(self.computation.outputs[place]) for place in places]
        for place, value in zip(places, stored, strict=True):
            self.outputs[place].store(position, value)


def generate_map(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    body = _ThreadBody(config, arguments)
    position = Position(arguments).unravelled("kept", config.kept_axes, own_index(arguments, block))
    body.store(range(len(body.outputs)), position, body.at(position, {}))


def generate_reduction(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    _ReductionKernel(config, arguments, block).emit()


class _ReductionKernel:
    """Generates a loop with reductions.

    A later stage recomputes its values, since arithmetic is cheaper than memory on a GPU.
    """

    def __init__(self, config: Config, arguments: GpuArguments, block: Expr) -> None:
        self.config, self.body, self.team = (
            config,
            _ThreadBody(config, arguments),
            Team(config.team, block),
        )
        size = arguments.size
        # Teams past the last have nothing to reduce, but must come to every barrier.
        self.is_real = self.team.number < size("threads")
        self.part, row = arguments.divided(minimum(self.team.number, size("threads") - 1), "rows")
        self.row = Position(arguments).unravelled("kept", config.kept_axes, row)
        self.first = self.part * size("piece")
        self.stop = where(self.is_real, minimum(self.first + size("piece"), size("length")), 0)

    def emit(self) -> None:
        body, computation = self.body, self.config.computation
        known: dict[int, Expr] = {}
        for stage in stages_of(computation):
            values = body.at(self.row, known | self._pass_over(stage, known))
            known = known | {number: values[number] for number in stage.then}
        terms = map(computation.term, computation.outputs)
        reduced = [place for place, term in enumerate(terms) if term and term.is_reduced]
        with when(self.is_real & (self.team.member == 0)):
            body.store(reduced, self.row.moved("part", self.part), body.at(self.row, known))

    def _pass_over(self, stage: Stage, known: dict[int, Expr]) -> dict[int, Expr]:
        """Run one stage over the team's row, and return the results of its reductions."""
        computation, lanes = self.config.computation, self.config.accessors[0].lanes
        reductions = {number: reduction_of(computation, number) for number in stage.reductions}
        totals = {
            n: [Variable(f.identity(1)) for _ in range(f.parts)] for n, f in reductions.items()
        }
        with loop(self.first + self.team.member, self.stop, self.team.size) as index:
            position = self.row.unravelled("reduced", self.config.reduced_axes, index)
            values = self.body.at(position, known)
            for number, reduction in reductions.items():
                (operand,) = computation.terms[number - len(computation.inputs)].operands
                run = reduction.across_lanes(values[operand].to(reduction.type).spread(lanes))
                added = reduction.added([part.get() for part in totals[number]], run)
                for part, value in zip(totals[number], added, strict=True):
                    part.set(value)
            self.body.store(stage.outputs, position, values)
        results = {}
        for number, reduction in reductions.items():
            own = reduction.result([part.get() for part in totals[number]])
            (total,) = self.team.combined((own,), reduction.combine_states)
            results[number] = scalar.converted(total, computation.dtype(number))
        return results
