"""The one calling convention: `status = kernel(arguments, first_chunk, last_chunk)`.

The kernel does chunks `first_chunk` up to, but not including, `last_chunk`, and returns zero
unless its data is at fault. `arguments` holds three addresses: scratch memory that is the
calling thread's alone, a table of int64 sizes, and a table with the address of each buffer.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from strida.core.rounding import CACHE_LINE, round_up
from strida.kernel.lang.control import define, loop
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.tree import Module, builder
from strida.kernel.lang.types import ADDRESS, INT64, UINT8, Type
from strida.kernel.lang.values import Expr, constant

SCRATCH, SIZES, BUFFERS = range(3)
ARGUMENT_COUNT = 3
OUT_OF_RANGE = 1  # The status of a kernel whose data has a bad index.


class Arguments:
    """A generator's access to what is given at run time. It asks for sizes by name."""

    def __init__(self, address: Expr) -> None:
        table = Pointer(address, ADDRESS)
        self.scratch = Pointer(table[SCRATCH], UINT8)
        self._sizes = Pointer(table[SIZES], INT64)
        self._buffers = Pointer(table[BUFFERS], ADDRESS)
        self.named: dict[str, Expr] = {}

    def size(self, name: str) -> Expr:
        if name not in self.named:
            self.named[name] = _read_once(self._sizes, len(self.named))
        return self.named[name]

    def table(self, name: str, length: int) -> Pointer:
        """The sizes "name 0", "name 1" and so on, as an array. Ask for it once."""
        first = len(self.named)
        self.named |= {f"{name} {n}": constant(0) for n in range(length)}
        return self._sizes + first

    def divided(self, index: Expr, name: str) -> tuple[Expr, Expr]:
        """The quotient and the remainder of an index and a size."""
        return index // self.size(name), index % self.size(name)

    def room(self, name: str, element_type: Type) -> Pointer:
        """The part of scratch memory that `lay_out_scratch` reserved under this name."""
        return (self.scratch + self.size(f"{name} room")).to(element_type)

    def buffer(self, position: int, element_type: Type) -> Pointer:
        return Pointer(_read_once(self._buffers, position), element_type)


def lay_out_scratch(sizes: dict[str, int], **nbytes: int) -> int:
    """Divide scratch memory into named parts.

    It adds each part's offset to `sizes`, and returns the total bytes.
    """
    total = 0
    for name, room in nbytes.items():
        sizes[f"{name} room"] = total
        total += round_up(room, CACHE_LINE)
    return total


def _read_once(table: Pointer, position: int) -> Expr:
    place = Expr("offset", ADDRESS, (table.address, constant(position)), table.element_type)
    return builder().add_first(Expr("load", table.element_type, (builder().add_first(place),)))


# generator(target, config, arguments, chunk) builds the code for one chunk. The kernel
# configuration holds all that is fixed while compiling, and its repr identifies the kernel.
Generator: TypeAlias = Callable[[Any, Any, Any, Expr], None]


class Launch(NamedTuple):
    """A kernel with all that it needs but the buffers."""

    generator: Generator
    config: Any
    sizes: dict[str, int]
    chunks: int
    scratch_bytes: int = 0
    # For each of its buffers, the number of one of the call's arrays and an offset in bytes. None
    # takes the arrays as they come.
    buffers: tuple[tuple[int, int], ...] | None = None
    # Memory that an operator's launches share. It is the array after the operator's own.
    workspace_bytes: int = 0
    # The type of its sizes and loops. GPUs are much quicker with 32 bits.
    index_type: Type = INT64
    # Each of the first launches may rearrange one operand: its number, and the bytes that it then
    # takes. This launch's buffers are the old and the new, and later ones get the new in the
    # operand's place. For a constant, that is done once.
    packs: tuple[int, int] | None = None


class Kernel(NamedTuple):
    """An entry of a back end's table."""

    # plan(target, inputs, outputs, attributes) picks generators and works out their sizes.
    plan: Callable[..., list[Launch] | None]
    # What tuning may pass as a further argument. The first is the default.
    choices: Sequence[object] = ()


def build_kernel(name: str, target: object, launch: Launch) -> tuple[Module, list[str]]:
    """The kernel, and the names of the sizes in the order of its table."""
    names: list[str] = []

    def kernel(address: Expr, first_chunk: Expr, last_chunk: Expr) -> Expr:
        arguments = Arguments(address)
        with loop(first_chunk, last_chunk) as chunk:
            launch.generator(target, launch.config, arguments, chunk)
        names.extend(arguments.named)
        return constant(0)

    return define(name, (ADDRESS, INT64, INT64), kernel), names
