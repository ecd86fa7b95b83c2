"""The calling convention on GPUs: a pointer for each buffer, and then one table of numbers.

A *chunk* is a block of threads. The table has each buffer's offset in bytes, since an OpenCL
buffer has no address to add it to, and then the sizes.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from strida.backends.gpu.codegen.dialects import KERNEL_NAME, THREADS
from strida.core.dims import larger
from strida.core.dims.substitution import distinct
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments, Launch
from strida.kernel.lang.control import define
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.tree import Module, Statement, builder, index_type
from strida.kernel.lang.types import ADDRESS, INT32, INT64, UINT32, UINT64, Type
from strida.kernel.lang.values import Expr

C = TypeVar("C")

WIDEST_ACCESS = 16  # In bytes.
STATUS = -1  # As a buffer's position: a word that a kernel sets if its data is at fault.
# Half of the range, so that the sum of two indices fits too.
LARGEST_NARROW_INDEX = 2**30 - 1


class GpuArguments(Arguments):
    """A generator's access to a GPU kernel's parameters."""

    def __init__(self) -> None:
        self.named = {}
        self.buffers: dict[int, Expr] = {}
        self.alignments: dict[int, int] = {}  # What each buffer's wide accesses need.

    def size(self, name: str) -> Expr:
        if name not in self.named:
            self.named[name] = Expr("size", index_type(), (), len(self.named))
        return self.named[name]

    def divided(self, index: Expr, name: str) -> tuple[Expr, Expr]:
        """A GPU has no instruction to divide, so this multiplies by the reciprocal."""
        if index.type != INT32:
            return super().divided(index, name)
        factor, shift = (self.size(f"{name}/{part}").to(UINT32) for part in ("factor", "shift"))
        quotient = (index.to(UINT32).to(UINT64) * factor.to(UINT64) >> shift.to(UINT64)).to(INT32)
        return quotient, index - quotient * self.size(name)

    def buffer(self, position: int, element_type: Type) -> Pointer:
        if position not in self.buffers:
            self.buffers[position] = Expr("buffer", ADDRESS, (), len(self.buffers))
        return Pointer(self.buffers[position], element_type)

    def report_fault(self) -> None:
        self.buffer(STATUS, INT32).store(1)


def size_in_table(name: str, size: int) -> int:
    """The size itself, or what the host works out from it if its name has a second part.

    "n/factor" and "n/shift" are what `divided` uses, and are exact for indices under 2**31.
    "n/float32" rounds the bits of a float64 to those of a float32, for devices that lack the first.
    """
    part, size = name.partition("/")[2], int(size)
    if not part:
        return size
    if part == "float32":
        with np.errstate(over="ignore"):
            return int(np.array(size, np.int64).view(np.float64).astype(np.float32).view(np.int32))
    shift = 31 + (size - 1).bit_length()
    return shift if part == "shift" else int(INT32.held(ceil_div(1 << shift, size)))


class BuiltKernel(NamedTuple):
    module: Module
    size_names: list[str]
    buffers: list[int]  # The positions of those that it uses, in the order of its parameters.
    alignments: dict[int, int]


def build_kernel(launch: Launch) -> BuiltKernel:
    arguments = GpuArguments()

    def kernel() -> None:
        launch.generator(None, launch.config, arguments, Expr("block", index_type()))

    module = define(KERNEL_NAME, (), kernel, index_type=launch.index_type, is_for_gpu=True)
    return BuiltKernel(module, list(arguments.named), list(arguments.buffers), arguments.alignments)


def launch_of(
    generator: Callable[[None, C, GpuArguments, Expr], None],
    config: C,
    sizes: dict[str, int],
    threads: int,
    arrays: Iterable[Strided],
    largest: int = 0,
    parameters: Mapping[str, int] | None = None,
) -> Launch:
    """A launch of this many threads, with 32-bit indices if they all fit.

    `largest` is any further bound on the indices that the kernel computes. `parameters` are sizes
    that hold 32 bits of a number, and so have no bearing on the indices.
    """
    bounds = distinct([largest, threads, *map(_reach, arrays), *map(_magnitude, sizes.values())])
    is_narrow = larger(*bounds) <= LARGEST_NARROW_INDEX
    blocks, sizes = ceil_div(threads, THREADS), {**sizes, **(parameters or {})}
    return Launch(generator, config, sizes, blocks, index_type=INT32 if is_narrow else INT64)


def _reach(x: Strided) -> int:
    return sum(n * _magnitude(stride) for n, stride in zip(x.shape, x.strides, strict=True))


def _magnitude(number: int) -> int:
    """As `abs`, but with no guard on the sign of a symbolic number."""
    return larger(number, -number)


_THREAD = {type: Expr("thread", type) for type in (INT32, INT64)}


def thread() -> Expr:
    """This thread's number in its block."""
    return _THREAD[index_type()]


def shared_array(element_type: Type, length: int) -> Pointer:
    """Memory that the threads of a block have in common."""
    return Pointer(
        builder().add_first(Expr("shared", ADDRESS, (), element_type.vector(length))), element_type
    )


def barrier() -> None:
    """Wait for all the threads of the block, each of which must come here."""
    builder().add(Statement("barrier"))
