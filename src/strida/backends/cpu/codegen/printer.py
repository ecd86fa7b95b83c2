"""Prints the kernel language as LLVM IR."""

import struct
from collections.abc import Iterable, Mapping

from strida.backends.cpu.codegen.target import Target
from strida.core.dtypes import Number
from strida.core.errors import DeviceError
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
    "abs": ("fabs", None, None),
    "sqrt": ("sqrt", None, None),
    **{name: (name, None, None) for name in ROUNDINGS},
    "multiply_add": ("fmuladd", None, None),
}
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


def print_module(module: Module, target: Target) -> str:
    declarations: dict[str, str] = {}
    functions = [
        _FunctionPrinter(target, declarations).print(function, exported=position == 0)
        for position, function in enumerate(module.functions.values())
    ]
    header = f'target triple = "{target.triple}"'
    return "\n\n".join([header, *functions, "\n".join(declarations.values()), METADATA])


def _type(type: Type) -> str:
    """Half types are held as integers, which every processor can load, mask and shuffle."""
    if type.kind in ("void", "address"):
        return "void" if type.kind == "void" else "ptr"
    name = f"i{type.bits}"
    if type.is_float and not type.is_half:
        name = "float" if type.bits == 32 else "double"
    return _vector(name, type.lanes)


def _vector(element: str, lanes: int) -> str:
    return element if lanes == 1 else f"<{lanes} x {element}>"


def _suffix(type: Type) -> str:
    element = f"{'f' if type.is_float and not type.is_half else 'i'}{type.bits}"
    return element if type.lanes == 1 else f"v{type.lanes}{element}"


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


def _constant(node: Statement) -> str:
    element = node.type.vector(1)
    if isinstance(node.detail, tuple):
        return _elements(_type(element), (_number(number, element) for number in node.detail))
    number = _number(node.detail, element)
    return number if node.type.lanes == 1 else f"splat ({_type(element)} {number})"


def _elements(type: str, numbers: Iterable[object]) -> str:
    return "<" + ", ".join(f"{type} {number}" for number in numbers) + ">"


def _variant(table: Mapping[str, tuple[str | None, ...]], node: Statement) -> str:
    type = node.operands[0].type
    name = table[node.op][0 if type.is_float else 1 if type.kind == "int" else 2]
    if name is None:
        raise TypeError(f"{type} has no operation {node.op}")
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


class _FunctionPrinter:
    """Each `_print_<op>` method prints one kind of node, and returns the name of its result."""

    def __init__(self, target: Target, declarations: dict[str, str]) -> None:
        self.target = target
        self.declarations = declarations
        self.lines: list[str] = []
        self.names: dict[int, str] = {}
        self.labels = 0
        self.exits: list[str] = []

    def print(self, function: Procedure, exported: bool) -> str:
        for position, parameter in enumerate(function.parameters):
            self.names[id(parameter)] = f"%p{position}"
        # LLVM turns variables into registers only if the first block declares them.
        self.body(sorted(function.body, key=lambda node: node.op != "local"))
        linkage = "" if exported else "internal "
        signature = (
            f"{_type(function.result)} @{function.name}({self.all_typed(function.parameters)})"
        )
        head = f"define {linkage}{signature} {ATTRIBUTES} {{"
        return "\n".join([head, *self.lines, "  unreachable", "}"])

    def body(self, nodes: list[Statement]) -> None:
        for node in nodes:
            if node.op in BINARY:
                a, b = node.operands
                name = self.assign(f"{_variant(BINARY, node)} {self.typed(a)}, {self.name(b)}")
            elif node.op in INTRINSICS:
                name = self._print_intrinsic(node)
            elif node.op in ATOMIC_UPDATES:
                update = ATOMIC_UPDATES[node.op]
                name = self.assign(f"atomicrmw {update} {self.all_typed(node.operands)} seq_cst")
            else:
                name = getattr(self, f"_print_{node.op}")(node)
            self.names[id(node)] = name

    def name(self, node: Statement) -> str:
        if node.op == "constant":
            return _constant(node)
        return f"@{node.detail}" if node.op == "function" else self.names[id(node)]

    def typed(self, node: Statement) -> str:
        return f"{_type(node.type)} {self.name(node)}"

    def all_typed(self, nodes: Iterable[Statement]) -> str:
        return ", ".join(map(self.typed, nodes))

    def do(self, instruction: str) -> None:
        self.lines.append(f"  {instruction}")

    def assign(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.do(f"{name} = {instruction}")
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

    def argument(self, node: Statement) -> tuple[str, str]:
        return _type(node.type), self.name(node)

    def new_labels(self, *purposes: str) -> Iterable[str]:
        self.labels += 1
        return [f"{purpose}{self.labels}" for purpose in purposes]

    def jump(self, destination: str, then_start: str) -> None:
        self.do(f"br label %{destination}")
        self.lines.append(f"{then_start}:")

    # Arithmetic

    def _print_intrinsic(self, node: Statement) -> str:
        if node.op in ("min", "max") and node.type.is_float and self.target.is_x86:
            return self._print_x86_extreme(node)
        if node.op in ROUNDINGS and not self.target.rounds_floats:
            raise DeviceError(f"rounding needs SSE4.1, which {self.target.processor} lacks")
        name = f"{_variant(INTRINSICS, node)}.{_suffix(node.type)}"
        return self.intrinsic(name, _type(node.type), *map(self.argument, node.operands))

    def _print_x86_extreme(self, node: Statement) -> str:
        """MAXPS gives its second operand if either is NaN, so only the first needs a test.

        LLVM's own `maximum` also orders -0 below +0, at three times the cost.
        """
        a, b = node.operands
        type, mask = _type(node.type), _type(BOOL.vector(node.type.lanes))
        order = "ogt" if node.op == "max" else "olt"
        first_wins = self.assign(f"fcmp {order} {self.typed(a)}, {self.name(b)}")
        plain = self.assign(f"select {mask} {first_wins}, {self.all_typed(node.operands)}")
        is_number = self.assign(f"fcmp ord {self.typed(a)}, {self.name(a)}")
        nan = self.typed(a)
        if not self.target.has_masks:
            # All ones is a NaN too. It makes the blend an OR, which more ports can run.
            bits = f"i{a.type.bits * a.type.lanes}"
            nan = f"{type} {self.assign(f'bitcast {bits} -1 to {type}')}"
        return self.assign(f"select {mask} {is_number}, {type} {plain}, {nan}")

    def _print_where(self, node: Statement) -> str:
        return self.assign(f"select {self.all_typed(node.operands)}")

    def _print_convert(self, node: Statement) -> str:
        (source,) = node.operands
        conversion = _conversion(source.type, node.type)
        if not source.type.is_half and not node.type.is_half:
            return self.assign(f"{conversion} {self.typed(source)} to {_type(node.type)}")
        if not self.target.converts_float16:
            raise DeviceError(
                f"float16 needs F16C instructions, which {self.target.processor} lacks"
            )
        half = _vector("half", node.type.lanes)
        first, second = ("bitcast", conversion) if source.type.is_half else (conversion, "bitcast")
        between = self.assign(f"{first} {self.typed(source)} to {half}")
        return self.assign(f"{second} {half} {between} to {_type(node.type)}")

    def _print_reinterpret(self, node: Statement) -> str:
        return self.assign(f"bitcast {self.all_typed(node.operands)} to {_type(node.type)}")

    def _print_spread(self, node: Statement) -> str:
        type = _type(node.type)
        first = self.assign(f"insertelement {type} poison, {self.all_typed(node.operands)}, i32 0")
        zeros = f"<{node.type.lanes} x i32> zeroinitializer"
        return self.assign(f"shufflevector {type} {first}, {type} poison, {zeros}")

    def _print_shuffle(self, node: Statement) -> str:
        if node.type.lanes == 1:
            return self.assign(
                f"extractelement {self.typed(node.operands[0])}, i32 {node.detail[0]}"
            )
        picks = _elements("i32", ("poison" if pick is None else pick for pick in node.detail))
        return self.assign(
            f"shufflevector {self.all_typed(node.operands)}, <{node.type.lanes} x i32> {picks}"
        )

    # Memory. Arrays may start at any byte, hence "align 1".

    def _print_local(self, node: Statement) -> str:
        return self.assign(f"alloca {_type(node.detail)}")

    def _print_offset(self, node: Statement) -> str:
        return self.assign(f"getelementptr {_type(node.detail)}, {self.all_typed(node.operands)}")

    def _print_load(self, node: Statement) -> str:
        return self.assign(f"load {_type(node.type)}, {self.all_typed(node.operands)}, align 1")

    def _print_store(self, node: Statement) -> None:
        self.do(f"store {self.all_typed(reversed(node.operands))}, align 1")

    def _print_masked_load(self, node: Statement) -> str:
        address, mask = map(self.argument, node.operands)
        name, type = f"masked.load.{_suffix(node.type)}.p0", _type(node.type)
        return self.intrinsic(name, type, address, ("i32", "1"), mask, (type, "zeroinitializer"))

    def _print_gather(self, node: Statement) -> str:
        address, offsets, mask = node.operands
        element, type, lanes = _type(node.type.vector(1)), _type(node.type), node.type.lanes
        places = self.assign(f"getelementptr {element}, {self.all_typed([address, offsets])}")
        arguments = (_vector("ptr", lanes), places), ("i32", "1"), self.argument(mask)
        name = f"masked.gather.{_suffix(node.type)}.v{lanes}p0"
        return self.intrinsic(name, type, *arguments, (type, "zeroinitializer"))

    def _print_masked_store(self, node: Statement) -> None:
        address, value, mask = map(self.argument, node.operands)
        name = f"masked.store.{_suffix(node.operands[1].type)}.p0"
        self.intrinsic(name, "void", value, address, ("i32", "1"), mask)

    def _print_store_past_cache(self, node: Statement) -> None:
        alignment = node.operands[1].type.bytes
        self.do(
            f"store {self.all_typed(reversed(node.operands))}, align {alignment}, !nontemporal !2"
        )

    def _print_fence(self, node: Statement) -> None:
        if self.target.is_x86:
            self.intrinsic("x86.sse.sfence", "void")
        else:
            self.do("fence release")

    def _print_prefetch(self, node: Statement) -> None:
        to_read, into_second_cache, as_data = ("i32", "0"), ("i32", "2"), ("i32", "1")
        address = self.argument(node.operands[0])
        self.intrinsic("prefetch.p0", "void", address, to_read, into_second_cache, as_data)

    def _print_atomic_load(self, node: Statement) -> str:
        operands = f"{_type(node.type)}, {self.all_typed(node.operands)}"
        return self.assign(f"load atomic {operands} seq_cst, align {node.type.bytes}")

    def _print_atomic_replace(self, node: Statement) -> str:
        pair = self.assign(f"cmpxchg {self.all_typed(node.operands)} seq_cst seq_cst")
        return self.assign(f"extractvalue {{{_type(node.type)}, i1}} {pair}, 0")

    def _print_pause(self, node: Statement) -> None:
        if self.target.is_x86:
            self.intrinsic("x86.sse2.pause", "void")
        else:
            self.intrinsic("aarch64.isb", "void", ("i32", "15"))  # YIELD takes no time at all.

    def _print_prepare_float_modes(self, node: Statement) -> None:
        """Stores two control words: the present one, and one that flushes subnormal numbers."""
        if self.target.is_x86:
            usual, flushing = map(self.name, node.operands)
            self.intrinsic("x86.sse.stmxcsr", "void", ("ptr", usual))
            word = self.assign(f"load i32, ptr {usual}")
            for place, bits in ((usual, COMMON_FLAGS), (flushing, COMMON_FLAGS | FLUSH_BITS)):
                self.do(f"store i32 {self.assign(f'or i32 {word}, {bits}')}, ptr {place}")

    def _print_set_float_mode(self, node: Statement) -> None:
        if self.target.is_x86:
            self.intrinsic("x86.sse.ldmxcsr", "void", self.argument(node.operands[0]))

    # Control

    def _print_call(self, node: Statement) -> str:
        return self.call(_type(node.type), f"@{node.detail}", self.all_typed(node.operands))

    def _print_call_at(self, node: Statement) -> str:
        address, *arguments = node.operands
        return self.call(_type(node.type), self.name(address), self.all_typed(arguments))

    def _print_call_library(self, node: Statement) -> str:
        type, name = _type(node.type), node.detail + "f" * (node.type.bits == 32)
        parameters = ", ".join([type] * len(node.operands))
        # A direct call would need a linkage table, for which the JIT's memory has no room.
        self.declarations[name] = (
            f"declare {type} @{name}({parameters})\n@{name}.address = internal global ptr @{name}"
        )
        address = self.assign(f"load volatile ptr, ptr @{name}.address")
        return self.call(type, address, self.all_typed(node.operands))

    def _print_return(self, node: Statement) -> None:
        self.do(f"ret {self.all_typed(node.operands) or 'void'}")
        self.lines.extend(f"{label}:" for label in self.new_labels("unreached"))

    def _print_loop(self, node: Statement) -> None:
        start, stop, step = map(self.name, node.operands)
        before, top, bottom, after = self.new_labels("before", "top", "bottom", "after")
        self.jump(before, before)
        enters = self.assign(f"icmp slt i64 {start}, {stop}")
        self.do(f"br i1 {enters}, label %{top}, label %{after}")
        self.lines.append(f"{top}:")
        index = self.assign(f"phi i64 [{start}, %{before}], [%{top}.next, %{bottom}]")
        self.names[id(node)] = index
        self.body(node.bodies[0])
        self.jump(bottom, bottom)
        self.do(f"%{top}.next = add nsw i64 {index}, {step}")
        repeats = self.assign(f"icmp slt i64 %{top}.next, {stop}")
        self.do(f"br i1 {repeats}, label %{top}, label %{after}")
        self.lines.append(f"{after}:")

    def _print_forever(self, node: Statement) -> None:
        top, after = self.new_labels("top", "after")
        self.jump(top, top)
        self.exits.append(after)
        self.body(node.bodies[0])
        self.jump(top, self.exits.pop())

    def _print_leave(self, node: Statement) -> None:
        self.jump(self.exits[-1], *self.new_labels("unreached"))

    def _print_when(self, node: Statement) -> None:
        if node.operands[0].op == "constant":
            self.body(node.bodies[0 if node.operands[0].detail else 1])
            return
        yes, no, after = self.new_labels("yes", "no", "after")
        weights = BRANCH_WEIGHTS[node.detail]
        self.do(f"br {self.all_typed(node.operands)}, label %{yes}, label %{no}{weights}")
        self.lines.append(f"{yes}:")
        self.body(node.bodies[0])
        self.jump(after, no)
        self.body(node.bodies[1])
        self.jump(after, after)
