"""Fused loops. In a map each thread has a few elements, and in a fold each team has one result."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from strida.backends.gpu.calling import GpuArguments, launch_of
from strida.backends.gpu.streams import Stream, StreamForm, lanes_for, own_index
from strida.backends.gpu.teams import WANTED_THREADS, Team, TeamForm
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel import scalar
from strida.kernel.axes import Axis, Position, axes_of, describe, loop_order, stride_names, volume
from strida.kernel.calling import Launch
from strida.kernel.control import loop, when
from strida.kernel.evaluation import Evaluation
from strida.kernel.memory import Variable
from strida.kernel.shared_folds import SharedFold
from strida.kernel.stages import Stage, fold_of, stages_of
from strida.kernel.types import Type
from strida.kernel.values import Value, minimum, where
from strida.ops.expression import Expression, Loop

# A fold is cut into parts only while each thread is left with this many turns.
FEWEST_TURNS_IN_A_PART = 16
MOST_PARTS = 1024


class Form(NamedTuple):
    expression: Expression
    streams: tuple[StreamForm, ...]  # For each input, then each output.
    kept_axes: int
    folded_axes: int
    team: TeamForm


def plan(inputs: Sequence[Strided], outputs: Sequence[Strided], loop: Loop) -> list[Launch]:
    nest = _Nest([*inputs, *outputs], loop)
    if (parts := nest.wanted_parts()) == 1:
        return [nest.launch()]
    shared = SharedFold(loop, inputs, outputs)
    first = _Nest(*shared.first()).launch(parts, shared.results)
    return shared.bound(first, _Nest(*shared.second(parts)).launch(), parts)


class _Nest:
    def __init__(self, arrays: Sequence[Strided], loop: Loop) -> None:
        self.arrays, self.expression = arrays, loop.expression
        axes = axes_of(loop.shape, arrays, loop_order(loop.shape, arrays), loop.axes)
        *outer, self.inner = axes or [Axis(1, (0,) * len(arrays))]
        self.outer, is_across = outer, bool(loop.axes) and not self.inner.is_folded
        itemsize = max([x.dtype.itemsize for x in arrays if x.shape == loop.shape], default=8)
        self.lanes = 1 if is_across else lanes_for(self.inner.size, itemsize)
        strides = tuple(stride * self.lanes for stride in self.inner.strides)
        axes = [*outer, Axis(self.inner.size // self.lanes, strides, self.inner.is_folded)]
        self.kept = [axis for axis in axes if not axis.is_folded]
        self.folded = [axis for axis in axes if axis.is_folded]
        self.team = TeamForm.of(volume(self.kept), volume(self.folded), is_across)

    def wanted_parts(self) -> int:
        if len(stages_of(self.expression)) > 1:
            return 1
        turns = volume(self.folded) // self.team.size
        idle = WANTED_THREADS // (volume(self.kept) * self.team.size)
        return max(min(turns // FEWEST_TURNS_IN_A_PART, idle, MOST_PARTS), 1)

    def launch(self, parts: int = 1, part_stride: int = 0) -> Launch:
        count, rows, length = len(self.arrays), volume(self.kept), volume(self.folded)
        sizes = {"threads": rows * parts, "rows": rows, "length": length}
        sizes["piece"] = ceil_div(length, parts)
        sizes.update(zip(stride_names("lane", count), self.inner.strides, strict=True))
        sizes.update(dict.fromkeys(stride_names("part", count), part_stride))
        form = Form(
            self.expression,
            tuple(map(self._stream, range(count))),
            describe(sizes, "kept", self.kept, count),
            describe(sizes, "folded", self.folded, count) if self.folded else 0,
            self.team,
        )
        generator = generate_fold if self.folded else generate_map
        return launch_of(generator, form, sizes, rows * parts * self.team.size, self.arrays)

    def _stream(self, n: int) -> StreamForm:
        element, others = Type.of(self.arrays[n].dtype), [axis.strides[n] for axis in self.outer]
        form = StreamForm.of(element, self.lanes, self.inner.strides[n], others)
        return form._replace(is_counter=n in self.expression.counters)


class _Body:
    def __init__(self, form: Form, arguments: GpuArguments) -> None:
        self.expression, count = form.expression, len(form.expression.inputs)
        streams = [Stream(arguments, n, each) for n, each in enumerate(form.streams)]
        self.inputs, self.outputs = streams[:count], streams[count:]

    def at(self, position: Position, known: dict[int, Value]) -> Evaluation:
        def fetch(number: int) -> Value | None:
            return self.inputs[number].load(position) if number < len(self.inputs) else None

        return Evaluation(self.expression, fetch, known)

    def store(self, places: Sequence[int], position: Position, values: Evaluation) -> None:
        stored = [values.stored(self.expression.outputs[place]) for place in places]
        for place, value in zip(places, stored, strict=True):
            self.outputs[place].store(position, value)


def generate_map(target: Any, form: Form, arguments: Any, block: Value) -> None:
    body = _Body(form, arguments)
    position = Position(arguments).unravelled("kept", form.kept_axes, own_index(arguments, block))
    body.store(range(len(body.outputs)), position, body.at(position, {}))


def generate_fold(target: Any, form: Form, arguments: Any, block: Value) -> None:
    _Fold(form, arguments, block).emit()


class _Fold:
    """A later stage works its values out again, since arithmetic is cheap beside memory."""

    def __init__(self, form: Form, arguments: GpuArguments, block: Value) -> None:
        self.form, self.body, self.team = form, _Body(form, arguments), Team(form.team, block)
        size = arguments.size
        # Teams past the last have nothing to fold, but must come to every barrier.
        self.is_real = self.team.number < size("threads")
        self.part, row = arguments.divided(minimum(self.team.number, size("threads") - 1), "rows")
        self.row = Position(arguments).unravelled("kept", form.kept_axes, row)
        self.first = self.part * size("piece")
        self.stop = where(self.is_real, minimum(self.first + size("piece"), size("length")), 0)

    def emit(self) -> None:
        body, expression = self.body, self.form.expression
        known: dict[int, Value] = {}
        for stage in stages_of(expression):
            values = body.at(self.row, known | self._pass_over(stage, known))
            known = known | {number: values[number] for number in stage.then}
        terms = map(expression.term, expression.outputs)
        folded = [place for place, term in enumerate(terms) if term and term.is_folded]
        with when(self.is_real & (self.team.member == 0)):
            body.store(folded, self.row.moved("part", self.part), body.at(self.row, known))

    def _pass_over(self, stage: Stage, known: dict[int, Value]) -> dict[int, Value]:
        """Returns the results of the stage's folds."""
        expression, lanes = self.form.expression, self.form.streams[0].lanes
        folds = {number: fold_of(expression, number) for number in stage.folds}
        totals = {n: [Variable(f.identity(1)) for _ in range(f.parts)] for n, f in folds.items()}
        with loop(self.first + self.team.member, self.stop, self.team.size) as index:
            position = self.row.unravelled("folded", self.form.folded_axes, index)
            values = self.body.at(position, known)
            for number, fold in folds.items():
                (operand,) = expression.terms[number - len(expression.inputs)].operands
                run = fold.across_lanes(values[operand].to(fold.type).spread(lanes))
                added = fold.added([part.get() for part in totals[number]], run)
                for part, value in zip(totals[number], added, strict=True):
                    part.set(value)
            self.body.store(stage.outputs, position, values)
        results = {}
        for number, fold in folds.items():
            own = fold.result([part.get() for part in totals[number]])
            (total,) = self.team.combined((own,), fold.combine_states)
            results[number] = scalar.converted(total, expression.dtype(number))
        return results
