"""Functions and programs as text, and functions as DOT for Graphviz."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from strida.compiler.control import subgraphs
from strida.compiler.ir import Function, Value
from strida.core.dims import value_of
from strida.core.text import printable
from strida.ops.attention import Attention
from strida.ops.attributes import NO_ATTRIBUTES, Attributes
from strida.ops.computation import Computation, Fused, LoopFusion
from strida.runtime.program import Block, HostCall, KernelCall, Operand, Program, inner_blocks

MOST_NAMED_TERMS = 8


def label(op: str, attributes: Attributes) -> str:
    """The operators that a step computes."""
    op = "matmul" if op == "linear" else op
    if isinstance(attributes, LoopFusion):
        return _terms(attributes.computation)
    if isinstance(attributes, Fused):
        before, after = (
            _terms(part) if part else "" for part in (attributes.before, attributes.after)
        )
        return " > ".join(filter(None, [before, op, after]))
    return op


def _terms(computation: Computation) -> str:
    names = [term.op for term in computation.terms]
    if len(names) > MOST_NAMED_TERMS:
        names[MOST_NAMED_TERMS - 2 : -1] = [f"{len(names) - MOST_NAMED_TERMS + 1} more"]
    return "+".join(names)


def _described_constant(value: Value) -> str:
    return f"constant {value.spec}" if value.shape else f"{value.dtype} {value.data}"


def as_text(function: Function) -> str:
    numbers: dict[Value, int] = defaultdict(itertools.count().__next__)

    def named(values: Sequence[Value], with_specs: bool = False) -> str:
        return ", ".join(
            _described_constant(value)
            if value.data is not None
            else f"%{numbers[value]}" + f": {value.spec}" * with_specs
            for value in values
        )

    lines = [f"  inputs {named(function.inputs, True)}"]
    for op, inputs, attributes, outputs, _ in function.nodes:
        is_plain = attributes != NO_ATTRIBUTES and not isinstance(
            attributes, Attention | LoopFusion | Fused
        )
        call = f"{label(op, attributes)}({named(inputs)})"
        lines.append(f"  {named(outputs, True)} = {call}" + f" {attributes}" * is_plain)
    return "\n".join([*lines, f"  outputs {named(function.outputs)}"])


def program_as_text(program: Program) -> str:
    """Symbolic sizes appear with their present values."""
    arena_bytes = value_of(program.arena_bytes)
    names = [f"input{n}" for n in range(len(program.inputs))]
    names += [f"result{n}" for n in range(len(program.results))]
    names += ["arena"] * bool(arena_bytes)
    names += [f"constant{n}" for n in range(len(program.constants))]
    names += [f"cursor{n}" for n in range(program.cursors)]
    lines = [f"arena of {arena_bytes} bytes", *_block_lines(program.instructions, names)]
    return "\n".join(f"  {line}" for line in lines)


def _block_lines(block: Block, names: Sequence[str]) -> Iterator[str]:
    def listed(operands: Sequence[Operand]) -> str:
        return ", ".join(
            names[x.buffer] + f"+{value_of(x.offset)}" * bool(value_of(x.offset)) for x in operands
        )

    for instruction in block:
        op, attributes, inputs, outputs = instruction.operation
        where = " on the host" if isinstance(instruction, HostCall) else ""
        yield f"{listed(outputs)} = {label(op, attributes)}({listed(inputs)}){where}"
        for launch in instruction.launches if isinstance(instruction, KernelCall) else ():
            generator = launch.generator.__module__.removeprefix("strida.backends.")
            yield f"  launch {generator}, chunks: {value_of(launch.chunks)}"
        for role, inner in inner_blocks(instruction).items():
            yield f"  {role}:"
            yield from (f"    {line}" for line in _block_lines(inner, names))


def as_dot(function: Function, inputs: Sequence[str], outputs: Sequence[str]) -> str:
    lines = _dot_lines(function, inputs, outputs, itertools.count())
    return "\n".join(["digraph strida {", "node [shape=box];", *lines, "}", ""])


def _quoted(text: str) -> str:
    """Users' names stay text: no quote ends the label, and no backslash or entity is expanded."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    lines = (printable(line).translate(escapes) for line in re.split("[\r\n]", text))
    return '"{}"'.format("\\n".join(lines))


def _dot_lines(
    function: Function, inputs: Sequence[str], outputs: Sequence[str], ids: Iterator[int]
) -> Iterator[str]:
    sources: dict[Value, int] = {}

    def box(text: str, reads: Sequence[Value], makes: Sequence[Value], style: str) -> Iterator[str]:
        for value in reads:
            if value not in sources:
                yield from box(_described_constant(value), (), [value], "plaintext")
        here = next(ids)
        sources.update(dict.fromkeys(makes, here))
        yield f"n{here} [label={_quoted(text)}, shape={style}];"
        yield from (f"n{sources[v]} -> n{here} [label={_quoted(str(v.spec))}];" for v in reads)

    for name, value in zip(inputs, function.inputs, strict=True):
        yield from box(name, (), [value], "ellipse")
    for node in function.nodes:
        yield from box(label(node.op, node.attributes), node.inputs, node.outputs, "box")
        for field, inner in subgraphs(node.attributes).items():
            role = field.replace("_", " ")
            yield f"subgraph cluster_{next(ids)} {{ label={_quoted(f'{node.op}: {role}')};"
            yield from _dot_lines(
                inner, ["in"] * len(inner.inputs), ["out"] * len(inner.outputs), ids
            )
            yield "}"
    for name, value in zip(outputs, function.outputs, strict=True):
        yield from box(name, [value], (), "ellipse")
