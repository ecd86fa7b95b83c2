"""Prints the kernel language as C. A vector becomes one variable for each lane."""

import math
import struct
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import WIDEST_ACCESS, BuiltKernel
from strida.backends.gpu.codegen.dialects import KERNEL_NAME, Dialect
from strida.core.dtypes import Number
from strida.kernel.lang.tree import Statement
from strida.kernel.lang.types import Type

SYMBOLS = {
    "add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "/", "mod": "%", "and_": "&",
    "or_": "|", "xor": "^", "lshift": "<<", "rshift": ">>", "lt": "<", "le": "<=", "gt": ">",
    "ge": ">=", "eq": "==", "ne": "!=",
}  # fmt: skip
# In C a signed result may not wrap around, so these are done without a sign.
WRAPPING = ("add", "sub", "mul", "floordiv", "mod", "lshift")
LIBRARY = {"abs": "fabs", "multiply_add": "fma"} | {
    name: name for name in ("ceil", "floor", "rint", "sqrt", "trunc")
}
POINTER_BYTES = 8


class Printed(NamedTuple):
    text: str
    uses_float64: bool
    has_table_in_memory: bool  # Because it is too large for a parameter.


def print_kernel(built: BuiltKernel, dialect: Dialect, is_aligned: bool) -> Printed:
    """The kernel's source. Unless `is_aligned`, vectors in buffers move one lane at a time."""
    printer = _Printer(dialect, is_aligned)
    (procedure,) = built.module.procedures.values()
    printer.body(procedure.body)
    buffers, index = len(built.buffers), built.module.index_type
    sizes = table_length(len(built.size_names))
    is_in_memory = 2 * POINTER_BYTES * buffers + index.bytes * sizes > dialect.most_parameter_bytes
    parameters = [f"GLOBAL char* __restrict__ memory{n}" for n in range(buffers)]
    parameters.append("GLOBAL const Table* given" if is_in_memory else "const Table table")
    lines = [
        dialect.prelude,
        *printer.vector_types.values(),
        f"typedef struct {{ i64 offsets[{buffers}]; {_type(index)} sizes[{sizes}]; }} Table;",
        *(["#define table (*given)"] if is_in_memory else []),
        f"KERNEL {KERNEL_NAME}({', '.join(parameters)}) {{",
        *(f"  GLOBAL char* b{n} = memory{n} + table.offsets[{n}];" for n in range(buffers)),
        *printer.lines,
        "}\n",
    ]
    return Printed("\n".join(lines), any("f64" in line for line in printer.lines), is_in_memory)


def table_length(sizes: int) -> int:
    """The table's number of sizes: even and not zero, so that the struct has no hidden padding."""
    return sizes + 2 - sizes % 2


def _type(type: Type) -> str:
    """The C type of one lane. Half types are held as integers."""
    if type.kind == "bool":
        return "bool"
    return f"{'u' if type.is_half else type.kind[0]}{type.bits}"


def _number(number: Number, type: Type) -> str:
    if type.kind == "bool":
        return "true" if number else "false"
    if not type.is_float:
        if abs(number) < 2**31:
            return f"({_type(type)}){int(number)}"
        return f"({_type(type)}){int(number) % 2**64:#x}UL"
    packed = struct.pack("<f" if type.bits == 32 else "<d", number)
    if not math.isfinite(number):
        return f"F{type.bits}_OF_BITS((u{type.bits}){int.from_bytes(packed, 'little'):#x}UL)"
    return f"({struct.unpack('<f', packed)[0]!r}f)" if type.bits == 32 else f"({float(number)!r})"


class _Printer:
    """Prints one kernel.

    Each `_print_<op>` method prints one kind of statement, and returns the names of its lanes.
    """

    def __init__(self, dialect: Dialect, is_aligned: bool) -> None:
        self.dialect, self.is_aligned = dialect, is_aligned
        self.lines: list[str] = []
        self.depth = 1
        self.names: dict[int, Sequence[str]] = {}
        self.spaces: dict[int, str] = {}  # Of the pointers that are not into buffers.
        self.vector_types: dict[str, str] = {}

    def body(self, statements: Iterable[Statement]) -> None:
        for statement in statements:
            if hasattr(self, f"_print_{statement.op}"):
                self.names[id(statement)] = getattr(self, f"_print_{statement.op}")(statement)
            else:
                operands = zip(*map(self.lanes, statement.operands), strict=True)
                self.names[id(statement)] = [
                    self.assign(_type(statement.type), self.expression(statement, *lane))
                    for lane in operands
                ]

    def lanes(self, statement: Statement) -> Sequence[str]:
        if statement.op == "constant":
            is_listed = isinstance(statement.detail, tuple)
            numbers = statement.detail if is_listed else [statement.detail] * statement.type.lanes
            return [_number(number, statement.type) for number in numbers]
        if statement.op in ("block", "thread"):
            return [f"({_type(statement.type)}){statement.op.upper()}"]
        if statement.op in ("buffer", "size"):
            return [
                f"b{statement.detail}"
                if statement.op == "buffer"
                else f"table.sizes[{statement.detail}]"
            ]
        return self.names[id(statement)]

    def name(self, statement: Statement) -> str:
        (name,) = self.lanes(statement)
        return name

    def do(self, line: str) -> None:
        self.lines.append("  " * self.depth + line)

    def new_name(self) -> str:
        return f"v{len(self.lines)}"

    def assign(self, type: str, expression: str) -> str:
        name = self.new_name()
        self.do(f"{type} {name} = {expression};")
        return name

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.do(f"{head} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.do("}")

    # Arithmetic

    def expression(self, statement: Statement, *operands: str) -> str:
        """The C expression for one lane of an arithmetic statement."""
        op, source, result = statement.op, statement.operands[0].type, statement.type
        if op in SYMBOLS:
            is_wrapping = op in WRAPPING and not source.is_float
            widened = "(u32)" * (source.bits < 32)  # Or else C would make it an int.
            a, b = (f"{widened}(u{source.bits}){x}" if is_wrapping else x for x in operands)
            return f"({_type(result)})({a} {SYMBOLS[op]} {b})"
        if op in ("min", "max"):
            a, b = operands
            is_nan = f" || {a} != {a}" * source.is_float
            return f"{a} {'<' if op == 'min' else '>'} {b}{is_nan} ? {a} : {b}"
        if op == "where":
            return "{} ? {} : {}".format(*operands)
        if op in ("convert", "reinterpret"):
            return f"({_type(result)}){_cast_function(op, source, result)}({operands[0]})"
        procedure = statement.detail if op == "call_library" else LIBRARY[op]
        return (
            f"{procedure}{self.dialect.float32_suffix * (result.bits == 32)}({', '.join(operands)})"
        )

    def _print_spread(self, statement: Statement) -> list[str]:
        return [self.name(statement.operands[0])] * statement.type.lanes

    def _print_shuffle(self, statement: Statement) -> list[str]:
        lanes = [lane for operand in statement.operands for lane in self.lanes(operand)]
        return [lanes[pick or 0] for pick in statement.detail]

    # Memory

    def _print_local(self, statement: Statement) -> list[str]:
        name, self.spaces[id(statement)] = self.new_name(), "PRIVATE"
        self.do(f"{_type(statement.detail)} {name}[{statement.detail.lanes}];")
        return [name]

    def _print_shared(self, statement: Statement) -> list[str]:
        name, self.spaces[id(statement)] = self.new_name(), "SHARED"
        array = f"{_type(statement.detail)} {name}[{statement.detail.lanes}]"
        self.do(f"SHARED_ARRAY ALIGNED({WIDEST_ACCESS}) {array};")
        return [name]

    def space(self, address: Statement) -> str:
        return self.spaces.get(id(address), "GLOBAL")

    def pointer(self, address: Statement, type: str) -> str:
        return f"(({self.space(address)} {type}*){self.name(address)})"

    def _print_offset(self, statement: Statement) -> list[str]:
        address, distance = statement.operands
        self.spaces[id(statement)], element_type = self.space(address), _type(statement.detail)
        moved = f"{self.pointer(address, element_type)} + {self.name(distance)}"
        return [self.assign(f"{self.space(address)} {element_type}*", moved)]

    def vector_type(self, address: Statement, type: Type) -> str | None:
        """A structure that is moved in one access, where that can be."""
        space = self.space(address)
        if type.lanes == 1 or space == "PRIVATE" or (space == "GLOBAL" and not self.is_aligned):
            return None
        name, alignment = f"{_type(type)}x{type.lanes}", min(type.bytes, WIDEST_ACCESS)
        fields = f"{{ {_type(type)} lane[{type.lanes}]; }}"
        self.vector_types[name] = f"typedef struct ALIGNED({alignment}) {fields} {name};"
        return name

    def _print_load(self, statement: Statement) -> list[str]:
        (address,), element_type, lanes = (
            statement.operands,
            _type(statement.type),
            range(statement.type.lanes),
        )
        if vector := self.vector_type(address, statement.type):
            whole = self.assign(vector, f"*{self.pointer(address, vector)}")
            return [f"{whole}.lane[{n}]" for n in lanes]
        return [
            self.assign(element_type, f"{self.pointer(address, element_type)}[{n}]") for n in lanes
        ]

    def _print_store(self, statement: Statement) -> None:
        address, value = statement.operands
        if vector := self.vector_type(address, value.type):
            whole = self.assign(vector, "{{" + ", ".join(self.lanes(value)) + "}}")
            self.do(f"*{self.pointer(address, vector)} = {whole};")
            return
        for n, lane in enumerate(self.lanes(value)):
            self.do(f"{self.pointer(address, _type(value.type))}[{n}] = {lane};")

    def _print_atomic_max(self, statement: Statement) -> list[str]:
        (address, value), type = statement.operands, _type(statement.type)
        return [self.assign(type, f"ATOMIC_MAX({self.pointer(address, type)}, {self.name(value)})")]

    # Control

    def _print_barrier(self, statement: Statement) -> None:
        self.do("BARRIER();")

    def _print_return(self, statement: Statement) -> None:
        self.do("return;")

    def _print_loop(self, statement: Statement) -> list[str]:
        (start, stop, step), index = map(self.name, statement.operands), self.new_name()
        self.names[id(statement)] = [index]
        with self.block(
            f"for ({_type(statement.type)} {index} = {start}; {index} < {stop}; {index} += {step})"
        ):
            self.body(statement.bodies[0])
        return [index]

    def _print_when(self, statement: Statement) -> None:
        with self.block(f"if ({self.name(statement.operands[0])})"):
            self.body(statement.bodies[0])
        if statement.bodies[1]:
            with self.block("else"):
                self.body(statement.bodies[1])


def _cast_function(op: str, source: Type, result: Type) -> str:
    """What has to be called where C's own cast would not do."""
    if op == "convert":
        return "widen_half" if source.is_half else "round_to_half" if result.is_half else ""
    if source.is_float == result.is_float or source.bits == 16:
        return ""
    return f"BITS_OF_F{source.bits}" if source.is_float else f"F{result.bits}_OF_BITS"
