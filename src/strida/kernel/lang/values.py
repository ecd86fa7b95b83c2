"""The expressions of the kernel language: scalars and vectors, with Python's operators.

A Python number takes the type of the other operand, or else the index type. A scalar combined with
a vector is broadcast to every lane. Any other mix of types is an error: `.to` converts. Integer
`//` and `%` are for operands that are not negative. Arithmetic on integer constants is folded while
the kernel is built.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from strida.core.dtypes import Number
from strida.kernel.lang.tree import Statement, builder, index_type
from strida.kernel.lang.types import BOOL, FLOAT32, FLOAT64, UINT16, UINT32, Type

Operand: TypeAlias = "Expr | Number"
Index: TypeAlias = "Expr | int"

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_CONSTANT_OPERATORS: dict[str, Callable[[int, int], int]] = {"min": min, "max": max} | {
    name: getattr(operator, name)
    for name in ("add", "sub", "mul", "floordiv", "mod", "and_", "or_", *COMPARISONS)
}


def _method(op: str, reflected: bool = False) -> Callable[["Expr", Operand], "Expr"]:
    if reflected:
        return lambda self, other: _binary(op, other, self)
    return lambda self, other: _binary(op, self, other)


class Expr(Statement):
    """A statement that has a value. Python's operators on it add statements to the kernel."""

    __slots__ = ()

    __add__, __radd__ = _method("add"), _method("add", reflected=True)
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __mul__, __rmul__ = _method("mul"), _method("mul", reflected=True)
    __truediv__, __rtruediv__ = _method("truediv"), _method("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floordiv"), _method("floordiv", reflected=True)
    __mod__, __rmod__ = _method("mod"), _method("mod", reflected=True)
    __and__, __rand__ = _method("and_"), _method("and_", reflected=True)
    __or__, __ror__ = _method("or_"), _method("or_", reflected=True)
    __xor__, __lshift__, __rshift__ = _method("xor"), _method("lshift"), _method("rshift")
    __lt__, __le__, __gt__, __ge__ = _method("lt"), _method("le"), _method("gt"), _method("ge")
    __hash__ = Statement.__hash__

    def __eq__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return _binary("eq", self, other)

    def __ne__(self, other: Operand) -> "Expr":  # type: ignore[override]
        return _binary("ne", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a kernel's value has no truth while it is built; use `when` or `where`")

    def __neg__(self) -> "Expr":
        return (-0.0 if self.type.is_float else 0) - self

    def __invert__(self) -> "Expr":
        if self.type == BOOL and self.known is not None:
            return constant(not self.known, BOOL)
        return self ^ (True if self.type.kind == "bool" else -1)

    def __abs__(self) -> "Expr":
        if self.type.is_float:
            return pure("abs", self.type, self)
        return maximum(self, -self) if self.type.kind == "int" else self

    @property
    def known(self) -> Any:
        """The number in every lane, if that is known while compiling; otherwise None."""
        return self.detail if self.op == "constant" and type(self.detail) is not tuple else None

    @property
    def lanes(self) -> int:
        return self.type.lanes

    def to(self, element_type: Type) -> "Expr":
        """Convert each lane. Floats round to nearest, or toward zero into integers."""
        type = element_type.vector(self.lanes)
        if type == self.type:
            return self
        if self.known is not None and not self.type.is_float and not type.is_half:
            return constant(self.known, type)
        if self.type.kind == "bfloat":
            return (self.bits_as(UINT16).to(UINT32) << 16).bits_as(FLOAT32).to(type)
        if type.kind == "bfloat":
            return _round_to_bfloat(self.to(FLOAT32)).bits_as(type)
        if (self.type.is_half or type.is_half) and FLOAT32.vector(self.lanes) not in (
            type,
            self.type,
        ):
            return self.to(FLOAT32).to(type)
        return pure("convert", type, self)

    def bits_as(self, element_type: Type) -> "Expr":
        """Reinterpret each lane's bits as another type of the same width."""
        return pure("reinterpret", element_type.vector(self.lanes), self)

    def spread(self, lanes: int) -> "Expr":
        """Broadcast a scalar to a vector of `lanes` lanes."""
        if self.lanes == lanes:
            return self
        if self.lanes != 1:
            raise TypeError(f"{self.type} cannot be spread over {lanes} lanes")
        if self.known is not None:
            return constant(self.known, self.type.vector(lanes))
        return pure("spread", self.type.vector(lanes), self)


def pure(op: str, type: Type, *operands: Expr, detail: object = None) -> Expr:
    """An operation without side effects, which the builder may deduplicate and hoist."""
    return builder().add_pure(Expr(op, type, operands, detail))


def constant(number: Number | Sequence[Number], type: Type | None = None) -> Expr:
    """One number in every lane of `type`, or a sequence with a number for each lane."""
    type = type or index_type()
    if isinstance(number, (int, float)):
        return Expr("constant", type, (), type.held(number))
    numbers = tuple(map(type.held, number))
    is_uniform = len(set(numbers)) == 1
    return Expr("constant", type.vector(len(numbers)), (), numbers[0] if is_uniform else numbers)


TRUE = constant(True, BOOL)


def as_expr(operand: Operand) -> Expr:
    if isinstance(operand, Expr):
        return operand
    if isinstance(operand, bool):
        return constant(operand, BOOL)
    return constant(operand, None if isinstance(operand, int) else FLOAT64)


def alike(*operands: Operand, lanes: int = 1) -> list[Expr]:
    """The operands, converted and broadcast to one type with at least `lanes` lanes."""
    values = [operand for operand in operands if isinstance(operand, Expr)]
    values = values or [as_expr(operands[0])]
    type = values[0].type.vector(max(lanes, *(value.lanes for value in values)))
    matched = [o.spread(type.lanes) if isinstance(o, Expr) else constant(o, type) for o in operands]
    if any(value.type != type for value in matched):
        raise TypeError(f"the types {[value.type for value in matched]} do not match")
    return matched


def _binary(op: str, left: Operand, right: Operand) -> Expr:
    a, b = _pair(left, right)
    type = BOOL.vector(a.lanes) if op in COMPARISONS else a.type
    if a.type.is_float:
        if a.type.is_half:
            raise TypeError(f"{a.type} is for storage only")
    elif "constant" in (a.op, b.op) and (simpler := _simplified(op, a, b, type)) is not None:
        return simpler
    return pure(op, type, a, b)


def _pair(left: Operand, right: Operand) -> Sequence[Expr]:
    """As `alike`, which is too slow for the two cases that most statements are."""
    if isinstance(left, Expr):
        if not isinstance(right, Expr):
            return left, constant(right, left.type)
        if left.type == right.type:
            return left, right
    return alike(left, right)


def _simplified(op: str, a: Expr, b: Expr, type: Type) -> Expr | None:
    """An integer operation with constants folded and identities removed, or None if it has none."""
    if a.known is not None and b.known is not None and op in _CONSTANT_OPERATORS:
        return constant(_CONSTANT_OPERATORS[op](a.known, b.known), type)
    if a.known is not None and op in ("add", "mul", "and_", "or_"):
        a, b = b, a
    if b.known == 0 and op in ("add", "sub", "or_", "lshift", "rshift"):
        return a
    if b.known == 0 and op in ("mul", "and_"):
        return b
    if b.known == 1 and (op in ("mul", "floordiv") or (op == "and_" and type.kind == "bool")):
        return a
    if b.known == 1 and op == "mod":
        return constant(0, type)
    return None


def minimum(a: Operand, b: Operand) -> Expr:
    """The smaller one, or NaN if either is."""
    return _binary("min", a, b)


def maximum(a: Operand, b: Operand) -> Expr:
    """The larger one, or NaN if either is."""
    return _binary("max", a, b)


def clamp(value: Operand, low: Operand, high: Operand) -> Expr:
    return minimum(maximum(value, low), high)


def divide_up(a: Index, b: Index) -> Expr:
    return (as_expr(a) + (b - 1)) // b


def next_multiple(a: Index, b: int) -> Expr:
    return divide_up(a, b) * b


def where(condition: Expr | bool, chosen: Operand, otherwise: Operand) -> Expr:
    condition = as_expr(condition)
    a, b = alike(chosen, otherwise, lanes=condition.lanes)
    if condition.known is not None:
        return a if condition.known else b
    return pure("where", a.type, condition.spread(a.lanes), a, b)


def is_nan(value: Expr) -> Expr:
    return value != value if value.type.is_float else constant(False, BOOL)


def sqrt(value: Expr) -> Expr:
    return pure("sqrt", value.type, value)


def rounded(value: Expr, mode: str) -> Expr:
    """Round to a whole number.

    `mode` is "floor", "ceil", "trunc", or "rint" for the nearest with halves to even.
    """
    return pure(mode, value.type, value)


def lane_bits(mask: Expr) -> Expr:
    """An unsigned integer with one bit for each lane, the first lowest."""
    return pure("reinterpret", Type("uint", mask.lanes), mask)


def any_lane(mask: Expr) -> Expr:
    return mask if mask.lanes == 1 else lane_bits(mask) != 0


def count_ones(value: Expr) -> Expr:
    """How many bits of an integer are set. Only a CPU has it."""
    return pure("count_ones", value.type, value)


def count_lanes(mask: Expr) -> Expr:
    return count_ones(lane_bits(mask).to(index_type()))


def multiply_add(a: Operand, b: Operand, c: Operand) -> Expr:
    """a * b + c for floats, with one rounding where the processor can."""
    operands = alike(a, b, c)
    return pure("multiply_add", operands[0].type, *operands)


def dot(a: Expr, b: Expr, total: Expr) -> Expr:
    """total plus the four products of the bytes in each int32 lane of a and b. Only a CPU has it.

    The bytes of b are signed. The target says whether those of a are, and whether the sum of two
    neighbouring products must fit 16 bits.
    """
    operands = alike(a, b, total)
    return pure("dot", operands[0].type, *operands)


def pick_bytes(table: Expr, indices: Expr) -> Expr:
    """Each index, which is below 16, picks among the table's bytes in its own group of 16 lanes."""
    return pure("pick_bytes", table.type, *alike(table, indices))


def take(vectors: Sequence[Expr], lanes: Sequence[int | None]) -> Expr:
    """A shuffle: pick lanes out of vectors laid end to end. None leaves a lane undefined."""
    width = vectors[0].lanes
    used = sorted({lane // width for lane in lanes if lane is not None}) or [0]
    if len(used) == 1 and width == 1:
        return vectors[used[0]].spread(len(lanes))
    if len(used) <= 2 and width > 1:
        picks = [n if n is None else used.index(n // width) * width + n % width for n in lanes]
        return _shuffle(vectors[used[0]], vectors[used[-1]], picks)
    # A shuffle has two sources, so gather from each half of the vectors and merge the results.
    middle = used[len(used) // 2] * width
    low = take(vectors, [n if n is not None and n < middle else None for n in lanes])
    high = take(vectors, [n if n is not None and n >= middle else None for n in lanes])
    merged = [n if n is None else i + len(lanes) * (n >= middle) for i, n in enumerate(lanes)]
    return _shuffle(low, high, merged)


def _shuffle(a: Expr, b: Expr, picks: Sequence[int | None]) -> Expr:
    if len(picks) == a.lanes and all(pick in (None, lane) for lane, pick in enumerate(picks)):
        return a
    return pure("shuffle", a.type.vector(len(picks)), a, b, detail=tuple(picks))


def _round_to_bfloat(value: Expr) -> Expr:
    bits = value.bits_as(UINT32)
    to_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return where(is_nan(value), 0x7FC0, to_even).to(UINT16)
