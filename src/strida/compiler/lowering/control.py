"""Lowers `cond`, `while_loop` and `scan` to branch and loop instructions.

A subgraph is lowered in line, so it shares the arena with the graph around it, and writes its
results straight to where they are wanted.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from strida.compiler.control import Cond, Scan, While
from strida.compiler.ir import Function, Node, Value
from strida.compiler.lowering.emitter import Emitter, Step, block_of, operation_of
from strida.compiler.lowering.layout import Buffer, Kind, Place
from strida.core.spec import Strided
from strida.ops.attributes import NO_ATTRIBUTES
from strida.runtime.program import Branch, Carry, Loop, Operation, Slicing, Test

# It takes the places of a function's inputs and of its outputs. See `nodes.lower_function`.
LowerFunction: TypeAlias = Callable[
    [Emitter, Function, Sequence[Place], Sequence[Place]], list[Place]
]


def lower(
    emitter: Emitter,
    node: Node,
    attributes: Cond | While | Scan,
    inputs: Sequence[Place],
    lower_function: LowerFunction,
    home: Callable[[Value], Place],
) -> list[Place]:
    """Returns the places of the node's results. `home` says where a scan stacks one."""
    lowering = _ControlLowering(emitter, node, inputs, lower_function)
    match attributes:
        case Cond():
            return lowering.cond(attributes)
        case While():
            return lowering.while_loop(attributes)
        case Scan():
            return lowering.scan(attributes, home)


class _Carried(NamedTuple):
    """A carried value has two buffers, and a cursor for the one to read and the one to write."""

    current: Place
    following: Place
    initial: Place
    spare: Place

    def instruction(self) -> Carry:
        cursors = self.current.buffer.number, self.following.buffer.number
        return Carry(*cursors, self.initial.operand(), self.spare.operand())


class _Sliced(NamedTuple):
    cursor: Place
    whole: Place

    def instruction(self) -> Slicing:
        first = self.whole.operand()._replace(strided=self.cursor.strided)
        return Slicing(self.cursor.buffer.number, first, self.whole.strided.byte_strides[0])


class _ControlLowering:
    def __init__(
        self, emitter: Emitter, node: Node, inputs: Sequence[Place], lower_function: LowerFunction
    ) -> None:
        self.emitter, self.node, self.inputs = emitter, node, inputs
        self.lower_function = lower_function

    def cond(self, branches: Cond) -> list[Place]:
        predicate, *captures = self.inputs
        results = [self.emitter.new(value.spec) for value in self.node.outputs]
        self.emitter.use([predicate, *results])
        blocks = [self._subgraph(branch, captures, results)[0] for branch in branches]
        self.emitter.steps.append(
            lambda: Branch(self._operation(results), predicate.operand(), *map(block_of, blocks))
        )
        return results

    def while_loop(self, functions: While) -> list[Place]:
        count = len(self.node.outputs)
        carried = list(map(self._carried, self.inputs[:count]))
        inputs = [*(each.current for each in carried), *self.inputs[count:]]
        with self.emitter.loop(_memory_of(carried, ())):
            test, (predicate,) = self._subgraph(functions.condition, inputs, ())
            self.emitter.use([predicate])
            body, _ = self._subgraph(functions.body, inputs, [each.following for each in carried])
        return self._loop(lambda: Test(block_of(test), predicate.operand()), body, carried, (), ())

    def scan(self, scan: Scan, home: Callable[[Value], Place]) -> list[Place]:
        stop = scan.carried + scan.scanned
        carried = list(map(self._carried, self.inputs[: scan.carried]))
        xs = list(map(self._sliced, self.inputs[scan.carried : stop]))
        ys = [self._sliced(home(y)) for y in self.node.outputs[scan.carried :]]
        inputs = [*(each.current for each in carried), *(x.cursor for x in xs), *self.inputs[stop:]]
        outputs = [*(each.following for each in carried), *(y.cursor for y in ys)]
        with self.emitter.loop(_memory_of(carried, [*xs, *ys])):
            body, _ = self._subgraph(scan.body, inputs, outputs)
        return self._loop(lambda: scan.length, body, carried, xs, ys)

    def _subgraph(
        self, function: Function, inputs: Sequence[Place], destinations: Sequence[Place]
    ) -> tuple[list[Step], list[Place]]:
        with self.emitter.block() as steps:
            return steps, self.lower_function(self.emitter, function, inputs, destinations)

    def _cursor(self, strided: Strided) -> Place:
        return self.emitter.whole(Buffer(Kind.CURSOR), strided)

    def _carried(self, start: Place) -> _Carried:
        initial = self.emitter.copied(start)
        spare = self._like(initial)
        return _Carried(self._cursor(spare.strided), self._cursor(spare.strided), initial, spare)

    def _like(self, place: Place) -> Place:
        return self.emitter.new(place.strided.spec, place.strided.memory_order())

    def _sliced(self, whole: Place) -> _Sliced:
        shape, dtype, strides = whole.strided
        return _Sliced(self._cursor(Strided(shape[1:], dtype, strides[1:])), whole)

    def _loop(
        self,
        bound: Callable[[], int | Test],
        body: list[Step],
        carried: Sequence[_Carried],
        xs: Sequence[_Sliced],
        ys: Sequence[_Sliced],
    ) -> list[Place]:
        lasts = [self._like(each.current) for each in carried]
        with self.emitter.block() as finish:
            for each, last in zip(carried, lasts, strict=True):
                self.emitter.copy(each.current, last)
        self.emitter.use(_memory_of(carried, ys))
        results = [*lasts, *(y.whole for y in ys)]

        def instruction() -> Loop:
            slicings = tuple(each.instruction() for each in (*xs, *ys))
            carries = tuple(each.instruction() for each in carried)
            blocks = block_of(body), block_of(finish)
            return Loop(self._operation(results), bound(), slicings, carries, *blocks)

        self.emitter.steps.append(instruction)
        return results

    def _operation(self, results: Sequence[Place]) -> Operation:
        """Without its subgraphs, which the instruction has in lowered form."""
        return operation_of(self.node.op, NO_ATTRIBUTES, self.inputs, results)


def _memory_of(carried: Sequence[_Carried], sliced: Sequence[_Sliced]) -> list[Place]:
    """What the cursors point into."""
    buffers = [place for each in carried for place in (each.initial, each.spare)]
    return [*buffers, *(each.whole for each in sliced)]
