"""A compiled function for one device and one layout of its inputs, as plain data.

A program's memory is a numbered list of *buffers*: its inputs, its results, its arena, its
constants, and then its *cursors*, which loops point into other buffers and move on.
"""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from strida.core.device import DeviceArray
from strida.core.dtypes import Array
from strida.core.spec import Strided
from strida.ops.attributes import NO_ATTRIBUTES, Attributes

if TYPE_CHECKING:
    from strida.kernel.lang.calling import Launch


class Operand(NamedTuple):
    """A strided view into one of the buffers. One that has no memory names buffer 0."""

    buffer: int
    offset: int  # In bytes.
    strided: Strided


class Operation(NamedTuple):
    """What an instruction computes, for profiles, for errors, and for the host to compute it."""

    op: str
    attributes: Attributes
    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]


class KernelCall(NamedTuple):
    """Launches kernels, one after another. Their `buffers` are the program's."""

    operation: Operation
    launches: "tuple[Launch, ...]"


class HostCall(NamedTuple):
    """Has the host run the NumPy reference of an operator that has no kernel."""

    operation: Operation


class Branch(NamedTuple):
    operation: Operation
    predicate: Operand
    if_true: "Block"
    if_false: "Block"


class Slicing(NamedTuple):
    """A cursor that points at one slice of an array in each iteration."""

    cursor: int
    first: Operand
    step: int  # In bytes.


class Carry(NamedTuple):
    """Two cursors that swap after each iteration, so that a carried value is never copied.

    The body reads `current` and writes `following`. After the loop, `current` has the last value.
    """

    current: int
    following: int
    initial: Operand
    spare: Operand


class Test(NamedTuple):
    """Instructions that run before each iteration, and the bool that they leave."""

    block: "Block"
    predicate: Operand


class Loop(NamedTuple):
    operation: Operation
    bound: int | Test  # The number of iterations, or what decides on each.
    slicings: tuple[Slicing, ...]
    carries: tuple[Carry, ...]
    body: "Block"
    finish: "Block"  # It copies the carried values out, since cursors mean nothing after the loop.

    def starts(self) -> Iterator[tuple[int, Operand]]:
        """Each cursor, and where it points in the first iteration."""
        for slicing in self.slicings:
            yield slicing.cursor, slicing.first
        for carry in self.carries:
            yield carry.current, carry.initial
            yield carry.following, carry.spare


Instruction: TypeAlias = KernelCall | HostCall | Branch | Loop
Block: TypeAlias = tuple[Instruction, ...]


class Program(NamedTuple):
    """It never writes to its inputs or its constants, so threads can run it side by side."""

    inputs: tuple[Strided, ...]
    results: tuple[Strided, ...]
    instructions: Block
    arena_bytes: int = 0  # Of the buffer for intermediate values. With 0 there is no such buffer.
    constants: tuple[Array | DeviceArray, ...] = ()  # In the device's memory, packed or plain.
    cursors: int = 0
    recipes: tuple[object, ...] = ()  # For each constant, the compiler's note of where it is from.

    @property
    def arguments(self) -> int:
        """How many buffers each run must be given: the inputs, the results and any arena."""
        return len(self.inputs) + len(self.results) + bool(self.arena_bytes)

    def launches(self) -> "list[Launch]":
        calls = (each for each in walk(self.instructions) if type(each) is KernelCall)
        return [launch for call in calls for launch in call.launches]

    @classmethod
    def of_launches(cls, launches: "Sequence[Launch]", arrays: Sequence[Strided]) -> "Program":
        """Bare launches on the caller's arrays, for packing, tuning and benchmarks."""
        whole = tuple((number, 0) for number in range(len(arrays)))
        bound = [each._replace(buffers=each.buffers or whole) for each in launches]
        return cls(
            (),
            tuple(arrays),
            (KernelCall(Operation("launch", NO_ATTRIBUTES, (), ()), tuple(bound)),),
        )


def inner_blocks(instruction: Instruction) -> dict[str, Block]:
    """By their roles."""
    match instruction:
        case Branch():
            return {"if true": instruction.if_true, "if false": instruction.if_false}
        case Loop(bound=Test(block=test)):
            return {"test": test, "body": instruction.body, "finish": instruction.finish}
        case Loop():
            return {"body": instruction.body, "finish": instruction.finish}
    return {}


def walk(block: Block) -> Iterator[Instruction]:
    """Its instructions, and all those inside them."""
    for instruction in block:
        yield instruction
        if isinstance(instruction, Branch | Loop):
            for inner in inner_blocks(instruction).values():
                yield from walk(inner)


def without_idle_calls(program: Program) -> Program:
    """A bound program has launches of no chunks, which are meant for other shapes."""

    def is_idle(each: object) -> bool:
        return type(each) is KernelCall and not any(launch.chunks for launch in each.launches)

    def pruned(part: Any) -> Any:
        if isinstance(part, Branch | Loop | Test):
            return type(part)(*map(pruned, part))
        if type(part) is tuple:  # A block.
            return tuple(pruned(each) for each in part if not is_idle(each))
        return part

    return program._replace(instructions=pruned(program.instructions))
