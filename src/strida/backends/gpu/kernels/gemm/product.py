"""A matrix product, as its schedules see it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

from strida.backends.gpu.codegen.calling import GpuArguments
from strida.backends.gpu.kernels.accessors import Accessor, AccessorConfig
from strida.backends.gpu.kernels.epilogue import store_through
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant, multiply_add
from strida.kernel.lib.axes import Position
from strida.ops.computation import Computation

A, B = range(2)  # The operands. A's *lines* are the result's rows, and B's are its columns.
LINES = ("rows", "columns")

# Loads a line's element at a place along K, the contracted axis, and its neighbours as more lanes.
Line: TypeAlias = Callable[[Expr], Expr]


class Loading(NamedTuple):
    """How an operand is read. Its extent along the lanes is a multiple of their number."""

    is_deep: bool  # Whether it is dense along K. The lanes then lie along K, or else across lines.
    lanes: int

    @property
    def steps(self) -> int:
        return self.lanes if self.is_deep else 1

    @property
    def lines(self) -> int:
        return 1 if self.is_deep else self.lanes


class ProductConfig(NamedTuple):
    """The arrays are A, B, any others that a line reads, and then those of `after`."""

    after: Computation
    accessors: tuple[AccessorConfig, ...]
    are_deep: tuple[bool, bool]

    def loading(self, operand: int) -> Loading:
        return Loading(self.are_deep[operand], self.accessors[operand].lanes)

    @property
    def total_type(self) -> Type:
        return Type.of(self.after.inputs[0]).computed


class Product(ABC):
    """One matrix of a batch. A subclass says where the operands and the result lie."""

    def __init__(self, config: ProductConfig, arguments: GpuArguments) -> None:
        self.config, self.arguments, self.size = config, arguments, arguments.size
        self.accessors = [
            Accessor(arguments, n, each, "columns") for n, each in enumerate(config.accessors)
        ]

    @abstractmethod
    def line(self, operand: int, index: Expr) -> Line:
        """The index and the place along K are in range, and multiples of the lanes along them."""

    @abstractmethod
    def position(self, row: Expr, column: Expr) -> Position:
        """Of a result."""

    def depth_range(self) -> tuple[Expr, Expr]:
        """The part of K to sum over, which is not empty."""
        return constant(0), self.size("depth")

    def store(self, total: Expr, row: Expr, column: Expr) -> None:
        store_through(self.config.after, self.accessors, total, self.position(row, column))


# From the number of a matrix in the batch.
ProductOf: TypeAlias = Callable[[Expr], Product]


def accumulated(a: Expr, b: Expr, total: Expr) -> Expr:
    return multiply_add(a, b, total) if total.type.is_float else a * b + total
