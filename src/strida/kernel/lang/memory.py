"""Variables, and typed pointers into memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from strida.kernel.lang.tree import Statement, builder
from strida.kernel.lang.types import ADDRESS, INT32, Type
from strida.kernel.lang.values import Expr, Index, Operand, as_expr, constant, pure


@dataclass(frozen=True, eq=False)
class Pointer:
    """`pointer + n` lies n elements on, and `pointer[n]` is the element there."""

    address: Expr
    element_type: Type

    def __add__(self, elements: Index) -> "Pointer":
        offset = as_expr(elements)
        if offset.known == 0:
            return self
        moved = pure("offset", ADDRESS, self.address, offset, detail=self.element_type)
        return Pointer(moved, self.element_type)

    def __getitem__(self, index: Index) -> Expr:
        return (self + index).load()

    def __setitem__(self, index: Index, value: Operand) -> None:
        (self + index).store(value)

    def to(self, element_type: Type) -> "Pointer":
        return Pointer(self.address, element_type)

    def load(self, lanes: int = 1, mask: Expr | None = None) -> Expr:
        """Memory under a false lane of the mask is not touched, and the lane is zero."""
        type = self.element_type.vector(lanes)
        if mask is None:
            return builder().add(Expr("load", type, (self.address,)))
        return builder().add(Expr("masked_load", type, (self.address, mask)))

    def gather(self, offsets: Expr, mask: Expr) -> Expr:
        """The element at each lane's offset. Lanes are masked as in `load`."""
        type = self.element_type.vector(offsets.lanes)
        return builder().add(Expr("gather", type, (self.address, offsets, mask)))

    def store(self, value: Operand, mask: Expr | None = None) -> None:
        stored = self._element(value)
        if mask is None:
            builder().add(Statement("store", operands=(self.address, stored)))
        else:
            builder().add(Statement("masked_store", operands=(self.address, stored, mask)))

    def store_past_cache(self, value: Expr) -> None:
        """A non-temporal store.

        The address must be aligned to its size, and a `fence` must follow.
        """
        builder().add(Statement("store_past_cache", operands=(self.address, self._element(value))))

    def prefetch(self) -> None:
        """Start to bring this line into the cache. Any address is allowed."""
        builder().add(Statement("prefetch", operands=(self.address,)))

    # Atomic operations are sequentially consistent, and those that write return the old value.

    def atomic_load(self) -> Expr:
        return builder().add(Expr("atomic_load", self.element_type, (self.address,)))

    def atomic_add(self, value: Operand) -> Expr:
        return self._atomic("atomic_add", value)

    def atomic_max(self, value: Operand) -> Expr:
        return self._atomic("atomic_max", value)

    def atomic_swap(self, value: Operand) -> Expr:
        return self._atomic("atomic_swap", value)

    def atomic_replace(self, expected: Operand, value: Operand) -> Expr:
        """Write `value` only if the old one is `expected`."""
        return self._atomic("atomic_replace", expected, value)

    def _atomic(self, op: str, *values: Operand) -> Expr:
        operands = (self.address, *map(self._element, values))
        return builder().add(Expr(op, self.element_type, operands))

    def _element(self, value: Operand) -> Expr:
        if not isinstance(value, Expr):
            return constant(value, self.element_type)
        if value.type.vector(1) != self.element_type:
            raise TypeError(f"cannot store {value.type} as {self.element_type}")
        return value


def local_array(type: Type) -> Pointer:
    """Stack memory for one vector, private to the procedure."""
    address = builder().add_first(Expr("local", ADDRESS, (), type))
    return Pointer(address, type.vector(1))


def fence() -> None:
    """Make the non-temporal stores so far visible to other threads."""
    builder().add(Statement("fence"))


def pause() -> None:
    """Tell the processor that this loop only waits."""
    builder().add(Statement("pause"))


@contextmanager
def subnormals_as_zero() -> Iterator[None]:
    """Flush subnormal numbers to zero on x86, where each can cost a hundred cycles.

    Other processors keep them. Both modes are prepared once for the procedure, so a switch is cheap
    enough for an inner loop.
    """
    usual, flushing = local_array(INT32), local_array(INT32)
    builder().add_first(
        Statement("prepare_float_modes", operands=(usual.address, flushing.address))
    )
    builder().add(Statement("set_float_mode", operands=(flushing.address,)))
    yield
    builder().add(Statement("set_float_mode", operands=(usual.address,)))


class Variable:
    """A value that loops and conditions can change."""

    def __init__(self, initial: "Operand | Type") -> None:
        self.type = initial if isinstance(initial, Type) else as_expr(initial).type
        self._slot = local_array(self.type)
        if not isinstance(initial, Type):
            self.set(initial)

    def get(self) -> Expr:
        return self._slot.load(self.type.lanes)

    def set(self, value: Operand) -> None:
        self._slot.store(
            value.spread(self.type.lanes) if isinstance(value, Expr) else constant(value, self.type)
        )
