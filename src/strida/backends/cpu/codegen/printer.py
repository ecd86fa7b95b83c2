"""Prints the kernel language as LLVM IR."""

import functools
import struct
from collections.abc import Iterable, Mapping

from strida.backends.cpu.codegen.dots import print_dot
from strida.backends.cpu.codegen.target import Target
from strida.core.dtypes import Number
from strida.core.errors import DeviceError
from strida.core.platform import native
from strida.kernel.lang.tree import Module, Procedure, Statement
from strida.kernel.lang.types import BOOL, Type

# The instruction for floats, signed integers and everything else.
BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "truediv": ("fdiv", None, None),
    "floordiv": (None, "udiv", "udiv"),
    "mod": (None, "urem", "urem"),
    "and_": (None, "and", "and"),
    "or_": (None, "or", "or"),
    "xor": (None, "xor", "xor"),
    "lshift": (None, "shl", "shl"),
    "rshift": (None, "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "gt": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    "ge": ("fcmp oge", "icmp sge", "icmp uge"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
ROUNDINGS = ("ceil", "floor", "rint", "trunc")
INTRINSICS = {
    "min": ("minimum", "smin", "umin"),
    "max": ("maximum", "smax", "umax"),
    "count_ones": (None, "ctpop", "ctpop"),
    "abs": ("fabs", None, None),
    "sqrt": ("sqrt", None, None),
    **{name: (name, None, None) for name in ROUNDINGS},
    "multiply_add": ("fmuladd", None, None),
}
X86_BYTE_PICKS = {16: "x86.ssse3.pshuf.b.128", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}
NEON_BYTE_PICK = "aarch64.neon.tbl1.v16i8"
ATOMIC_UPDATES = {"atomic_add": "add", "atomic_max": "max", "atomic_swap": "xchg"}
BRANCH_WEIGHTS = {None: "", True: ", !prof !0", False: ", !prof !1"}
METADATA = """!0 = !{!"branch_weights", i32 1000, i32 1}
!1 = !{!"branch_weights", i32 1, i32 1000}
!2 = !{i32 1}"""
FLUSH_BITS = 0x8040  # Of MXCSR: flush to zero, and denormals are zero.
# Inexact, underflow and denormal. Raising a flag that a switch of modes has cleared can stall.
COMMON_FLAGS = 0x32
# Without these, LLVM splits 512-bit vectors in two on many of the processors that have them.
ATTRIBUTES = 'nounwind noinline "prefer-vector-width"="512" "min-legal-vector-width"="512"'


def print_module(module: Module, target: Target, attributes: str = "") -> str:
    """Each procedure gets the attributes, beside the usual ones."""
    declarations: dict[str, str] = {}
    procedures = [
        ProcedurePrinter(target, declarations).print(procedure, attributes)
        for procedure in module.procedures.values()
    ]
    return "\n\n".join([_header(target), *procedures, "\n".join(declarations.values()), METADATA])


def _header(target: Target) -> str:
    assembly = native.STACK_PROBE_ASSEMBLY if native.probes_stack(target.triple) else ()
    lines = [f'target triple = "{target.triple}"', *(f'module asm "{line}"' for line in assembly)]
    return "\n".join(lines)


def _attributes(target: Target) -> str:
    probe = f' "probe-stack"="{native.STACK_PROBE}"' if native.probes_stack(target.triple) else ""
    return ATTRIBUTES + probe


@functools.cache
def _type(type: Type) -> str:
    """LLVM's name for a type. Halves are integers, which every processor can load and shuffle."""
    if type.kind in ("void", "address"):
        return "void" if type.kind == "void" else "ptr"
    name = f"i{type.bits}"
    if type.is_float and not type.is_half:
        name = "float" if type.bits == 32 else "double"
    return _vector(name, type.lanes)


def _vector(element_type: str, lanes: int) -> str:
    return element_type if lanes == 1 else f"<{lanes} x {element_type}>"


def _suffix(type: Type) -> str:
    element_type = f"{'f' if type.is_float and not type.is_half else 'i'}{type.bits}"
    return element_type if type.lanes == 1 else f"v{type.lanes}{element_type}"


def _number(number: Number, type: Type) -> str:
    if type.kind == "address":
        return "null"
    if type.kind == "bool":
        return "true" if number else "false"
    if not type.is_float:
        return str((int(number) + (1 << type.bits - 1)) % (1 << type.bits) - (1 << type.bits - 1))
    if type.bits == 32:
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex()


def _constant(statement: Statement) -> str:
    element_type = statement.type.vector(1)
    if isinstance(statement.detail, tuple):
        return _elements(
            _type(element_type), (_number(number, element_type) for number in statement.detail)
        )
    number = _number(statement.detail, element_type)
    return number if statement.type.lanes == 1 else f"splat ({_type(element_type)} {number})"


def _elements(type: str, numbers: Iterable[object]) -> str:
    return "<" + ", ".join(f"{type} {number}" for number in numbers) + ">"


def _variant(table: Mapping[str, tuple[str | None, ...]], statement: Statement) -> str:
    type = statement.operands[0].type
    name = table[statement.op][0 if type.is_float else 1 if type.kind == "int" else 2]
    if name is None:
        raise TypeError(f"{type} has no operation {statement.op}")
    return name


def _conversion(source: Type, result: Type) -> str:
    if "address" in (source.kind, result.kind):
        return "ptrtoint" if source.kind == "address" else "inttoptr"
    if source.is_float and result.is_float:
        return "fpext" if result.bits > source.bits else "fptrunc"
    if source.is_float:
        return "fptosi" if result.kind == "int" else "fptoui"
    if result.is_float:
        return "sitofp" if source.kind == "int" else "uitofp"
    if result.bits > source.bits:
        return "sext" if source.kind == "int" else "zext"
    return "trunc" if result.bits < source.bits else "bitcast"


class ProcedurePrinter:
    """Prints one procedure.

    Each `_print_<op>` method prints one kind of statement, and returns the name of its result.
    """

    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target = target
        self.declarations = declarations
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.labels = 0
        self.exits: list[str] = []

    def print(self, procedure: Procedure, attributes: str) -> str:
        for position, parameter in enumerate(procedure.parameters):
            self.names[id(parameter)] = f"%p{position}"
        # LLVM turns variables into registers only if the first block declares them.
        self.body(sorted(procedure.body, key=lambda statement: statement.op != "local"))
        linkage = "" if procedure.is_entry else "internal "
        signature = (
            f"{_type(procedure.result)} @{procedure.name}({self.all_typed(procedure.parameters)})"
        )
        head = f"define {linkage}{signature} {_attributes(self.target)} {attributes}{{"
        return "\n".join([head, *self.lines, "  unreachable", "}"])

    def body(self, statements: list[Statement]) -> None:
        for statement in statements:
            if statement.op in BINARY:
                a, b = statement.operands
                name = self.assign(f"{_variant(BINARY, statement)} {self.typed(a)}, {self.name(b)}")
            elif statement.op in INTRINSICS:
                name = self._print_intrinsic(statement)
            elif statement.op in ATOMIC_UPDATES:
                update = ATOMIC_UPDATES[statement.op]
                name = self.assign(
                    f"atomicrmw {update} {self.all_typed(statement.operands)} seq_cst"
                )
            else:
                name = getattr(self, f"_print_{statement.op}")(statement)
            self.names[id(statement)] = name

    def name(self, statement: Statement) -> str:
        if statement.op == "constant":
            return _constant(statement)
        return f"@{statement.detail}" if statement.op == "function" else self.names[id(statement)]

    def typed(self, statement: Statement) -> str:
        return f"{_type(statement.type)} {self.name(statement)}"

    def all_typed(self, statements: Iterable[Statement]) -> str:
        return ", ".join(map(self.typed, statements))

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return name

    def call(self, result: str, callee: str, arguments: str) -> str:
        if result != "void":
            return self.assign(f"call {result} {callee}({arguments})")
        self.do(f"call void {callee}({arguments})")
        return ""

    def intrinsic(self, name: str, result: str, *arguments: tuple[str, str]) -> str:
        types = ", ".join(type for type, _ in arguments)
        self.declarations[name] = f"declare {result} @llvm.{name}({types})"
        return self.call(result, f"@llvm.{name}", ", ".join(map(" ".join, arguments)))

    def argument(self, statement: Statement) -> tuple[str, str]:
        return _type(statement.type), self.name(statement)

    def new_labels(self, *purposes: str) -> Iterable[str]:
        self.labels += 1
        return [f"{purpose}{self.labels}" for purpose in purposes]

    def jump(self, destination: str, then_start: str) -> None:
        self.do(f"br label %{destination}")
        self.lines.append(f"{then_start}:")

    # Arithmetic

    def _print_intrinsic(self, statement: Statement) -> str:
        if statement.op in ("min", "max") and statement.type.is_float and self.target.is_x86:
            return self._print_x86_extreme(statement)
        if statement.op in ROUNDINGS and not self.target.rounds_floats:
            raise DeviceError(f"rounding needs SSE4.1, which {self.target.processor} lacks")
        name = f"{_variant(INTRINSICS, statement)}.{_suffix(statement.type)}"
        return self.intrinsic(name, _type(statement.type), *map(self.argument, statement.operands))

    def _print_x86_extreme(self, statement: Statement) -> str:
        """MAXPS gives its second operand if either is NaN, so only the first needs a test.

        LLVM's own `maximum` also orders -0 below +0, at three times the cost.
        """
        a, b = statement.operands
        type, mask = _type(statement.type), _type(BOOL.vector(statement.type.lanes))
        order = "ogt" if statement.op == "max" else "olt"
        first_wins = self.assign(f"fcmp {order} {self.typed(a)}, {self.name(b)}")
        plain = self.assign(f"select {mask} {first_wins}, {self.all_typed(statement.operands)}")
        is_number = self.assign(f"fcmp ord {self.typed(a)}, {self.name(a)}")
        nan = self.typed(a)
        if not self.target.has_masks:
            # All ones is a NaN too. It makes the blend an OR, which more ports can run.
            bits = f"i{a.type.bits * a.type.lanes}"
            nan = f"{type} {self.assign(f'bitcast {bits} -1 to {type}')}"
        return self.assign(f"select {mask} {is_number}, {type} {plain}, {nan}")

    def _print_dot(self, statement: Statement) -> str:
        return print_dot(self, statement)

    def _print_pick_bytes(self, statement: Statement) -> str:
        name = X86_BYTE_PICKS[statement.type.lanes] if self.target.is_x86 else NEON_BYTE_PICK
        return self.intrinsic(name, _type(statement.type), *map(self.argument, statement.operands))

    def _print_where(self, statement: Statement) -> str:
        return self.assign(f"select {self.all_typed(statement.operands)}")

    def _print_convert(self, statement: Statement) -> str:
        (source,) = statement.operands
        conversion = _conversion(source.type, statement.type)
        if not source.type.is_half and not statement.type.is_half:
            return self.assign(f"{conversion} {self.typed(source)} to {_type(statement.type)}")
        if not self.target.converts_float16:
            raise DeviceError(
                f"float16 needs F16C instructions, which {self.target.processor} lacks"
            )
        half = _vector("half", statement.type.lanes)
        first, second = ("bitcast", conversion) if source.type.is_half else (conversion, "bitcast")
        between = self.assign(f"{first} {self.typed(source)} to {half}")
        return self.assign(f"{second} {half} {between} to {_type(statement.type)}")

    def _print_reinterpret(self, statement: Statement) -> str:
        return self.assign(
            f"bitcast {self.all_typed(statement.operands)} to {_type(statement.type)}"
        )

    def _print_spread(self, statement: Statement) -> str:
        type = _type(statement.type)
        first = self.assign(
            f"insertelement {type} poison, {self.all_typed(statement.operands)}, i32 0"
        )
        zeros = f"<{statement.type.lanes} x i32> zeroinitializer"
        return self.assign(f"shufflevector {type} {first}, {type} poison, {zeros}")

    def _print_shuffle(self, statement: Statement) -> str:
        if statement.type.lanes == 1:
            return self.assign(
                f"extractelement {self.typed(statement.operands[0])}, i32 {statement.detail[0]}"
            )
        picks = _elements("i32", ("poison" if pick is None else pick for pick in statement.detail))
        sources = self.all_typed(statement.operands)
        return self.assign(f"shufflevector {sources}, <{statement.type.lanes} x i32> {picks}")

    # Memory. Arrays may start at any byte, hence "align 1".

    def _print_local(self, statement: Statement) -> str:
        return self.assign(f"alloca {_type(statement.detail)}")

    def _print_offset(self, statement: Statement) -> str:
        return self.assign(
            f"getelementptr {_type(statement.detail)}, {self.all_typed(statement.operands)}"
        )

    def _print_load(self, statement: Statement) -> str:
        return self.assign(
            f"load {_type(statement.type)}, {self.all_typed(statement.operands)}, align 1"
        )

    def _print_store(self, statement: Statement) -> None:
        self.do(f"store {self.all_typed(reversed(statement.operands))}, align 1")

    def _print_masked_load(self, statement: Statement) -> str:
        address, mask = map(self.argument, statement.operands)
        name, type = f"masked.load.{_suffix(statement.type)}.p0", _type(statement.type)
        return self.intrinsic(name, type, address, ("i32", "1"), mask, (type, "zeroinitializer"))

    def _print_gather(self, statement: Statement) -> str:
        address, offsets, mask = statement.operands
        element_type, type, lanes = (
            _type(statement.type.vector(1)),
            _type(statement.type),
            statement.type.lanes,
        )
        places = self.assign(f"getelementptr {element_type}, {self.all_typed([address, offsets])}")
        arguments = (_vector("ptr", lanes), places), ("i32", "1"), self.argument(mask)
        name = f"masked.gather.{_suffix(statement.type)}.v{lanes}p0"
        return self.intrinsic(name, type, *arguments, (type, "zeroinitializer"))

    def _print_masked_store(self, statement: Statement) -> None:
        address, value, mask = map(self.argument, statement.operands)
        name = f"masked.store.{_suffix(statement.operands[1].type)}.p0"
        self.intrinsic(name, "void", value, address, ("i32", "1"), mask)

    def _print_store_past_cache(self, statement: Statement) -> None:
        alignment = statement.operands[1].type.bytes
        operands = self.all_typed(reversed(statement.operands))
        self.do(f"store {operands}, align {alignment}, !nontemporal !2")

    def _print_fence(self, statement: Statement) -> None:
        if self.target.is_x86:
            self.intrinsic("x86.sse.sfence", "void")
        else:
            self.do("fence release")

    def _print_prefetch(self, statement: Statement) -> None:
        to_read, into_second_cache, as_data = ("i32", "0"), ("i32", "2"), ("i32", "1")
        address = self.argument(statement.operands[0])
        self.intrinsic("prefetch.p0", "void", address, to_read, into_second_cache, as_data)

    def _print_atomic_load(self, statement: Statement) -> str:
        operands = f"{_type(statement.type)}, {self.all_typed(statement.operands)}"
        return self.assign(f"load atomic {operands} seq_cst, align {statement.type.bytes}")

    def _print_atomic_replace(self, statement: Statement) -> str:
        pair = self.assign(f"cmpxchg {self.all_typed(statement.operands)} seq_cst seq_cst")
        return self.assign(f"extractvalue {{{_type(statement.type)}, i1}} {pair}, 0")

    def _print_pause(self, statement: Statement) -> None:
        if self.target.is_x86:
            self.intrinsic("x86.sse2.pause", "void")
        else:
            self.intrinsic("aarch64.isb", "void", ("i32", "15"))  # YIELD takes no time at all.

    def _print_prepare_float_modes(self, statement: Statement) -> None:
        """Stores two control words: the present one, and one that flushes subnormal numbers."""
        if self.target.is_x86:
            usual, flushing = map(self.name, statement.operands)
            self.intrinsic("x86.sse.stmxcsr", "void", ("ptr", usual))
            word = self.assign(f"load i32, ptr {usual}")
            for place, bits in ((usual, COMMON_FLAGS), (flushing, COMMON_FLAGS | FLUSH_BITS)):
                self.do(f"store i32 {self.assign(f'or i32 {word}, {bits}')}, ptr {place}")

    def _print_set_float_mode(self, statement: Statement) -> None:
        if self.target.is_x86:
            self.intrinsic("x86.sse.ldmxcsr", "void", self.argument(statement.operands[0]))

    # Control

    def _print_call(self, statement: Statement) -> str:
        return self.call(
            _type(statement.type), f"@{statement.detail}", self.all_typed(statement.operands)
        )

    def _print_call_at(self, statement: Statement) -> str:
        address, *arguments = statement.operands
        return self.call(_type(statement.type), self.name(address), self.all_typed(arguments))

    def _print_call_library(self, statement: Statement) -> str:
        return self._call_outside(statement.detail + "f" * (statement.type.bits == 32), statement)

    def _print_call_shared(self, statement: Statement) -> str:
        return self._call_outside(statement.detail, statement)

    def _call_outside(self, name: str, statement: Statement) -> str:
        type = _type(statement.type)
        parameters = ", ".join(_type(operand.type) for operand in statement.operands)
        # A direct call would need a linkage table, for which the JIT's memory has no room.
        self.declarations[name] = (
            f"declare {type} @{name}({parameters})\n@{name}.address = internal global ptr @{name}"
        )
        address = self.assign(f"load volatile ptr, ptr @{name}.address")
        return self.call(type, address, self.all_typed(statement.operands))

    def _print_return(self, statement: Statement) -> None:
        self.do(f"ret {self.all_typed(statement.operands) or 'void'}")
        self.lines.extend(f"{label}:" for label in self.new_labels("unreached"))

    def _print_loop(self, statement: Statement) -> None:
        start, stop, step = map(self.name, statement.operands)
        before, top, bottom, after = self.new_labels("before", "top", "bottom", "after")
        self.jump(before, before)
        enters = self.assign(f"icmp slt i64 {start}, {stop}")
        self.do(f"br i1 {enters}, label %{top}, label %{after}")
        self.lines.append(f"{top}:")
        index = self.assign(f"phi i64 [{start}, %{before}], [%{top}.next, %{bottom}]")
        self.names[id(statement)] = index
        self.body(statement.bodies[0])
        self.jump(bottom, bottom)
        self.do(f"%{top}.next = add nsw i64 {index}, {step}")
        repeats = self.assign(f"icmp slt i64 %{top}.next, {stop}")
        self.do(f"br i1 {repeats}, label %{top}, label %{after}")
        self.lines.append(f"{after}:")

    def _print_forever(self, statement: Statement) -> None:
        top, after = self.new_labels("top", "after")
        self.jump(top, top)
        self.exits.append(after)
        self.body(statement.bodies[0])
        self.jump(top, self.exits.pop())

    def _print_leave(self, statement: Statement) -> None:
        self.jump(self.exits[-1], *self.new_labels("unreached"))

    def _print_when(self, statement: Statement) -> None:
        if statement.operands[0].op == "constant":
            self.body(statement.bodies[0 if statement.operands[0].detail else 1])
            return
        yes, no, after = self.new_labels("yes", "no", "after")
        weights = BRANCH_WEIGHTS[statement.detail]
        self.do(f"br {self.all_typed(statement.operands)}, label %{yes}, label %{no}{weights}")
        self.lines.append(f"{yes}:")
        self.body(statement.bodies[0])
        self.jump(after, no)
        self.body(statement.bodies[1])
        self.jump(after, after)
