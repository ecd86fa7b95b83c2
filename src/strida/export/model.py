"""A function as an ONNX model. Its passes run first, which leaves few operators to translate."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper

from strida.compiler.control import Cond, Scan, While
from strida.compiler.ir import Function, Node, Value
from strida.compiler.passes import FOR_EXPORT, run_passes
from strida.core import dtypes
from strida.core.dims import Dim
from strida.core.errors import ModelError, TracingError
from strida.core.limits import MOST_ONNX_BYTES
from strida.core.spec import Shape, Spec, stored_part
from strida.export import arithmetic, arranging, pooling
from strida.export.writer import Inexpressible, Writer, declared

OPSET, IR_VERSION = 21, 10

RULES = arithmetic.RULES | arranging.RULES | pooling.RULES


def as_onnx(
    function: Function, inputs: Sequence[str], outputs: Sequence[str], fits: int = 1
) -> onnx.ModelProto:
    """`fits` is 1 for the named extents that the graph was built for, and 0 for any others."""
    if clashes := [name for name in outputs if name in inputs or not name]:
        raise ModelError(f"in ONNX an output needs a name of its own, unlike {clashes}")
    exporter = _Exporter(
        {name: x.shape for name, x in zip(inputs, function.inputs, strict=True)}, outputs
    )
    results = exporter.write(function, inputs)
    if isinstance(fits, Dim):
        results = exporter.failing_unless(fits, results)
    if exporter.missing:
        raise ModelError(f"ONNX has no counterpart for: {', '.join(sorted(exporter.missing))}")
    if sum(len(tensor.raw_data) for tensor in exporter.initializers) >= MOST_ONNX_BYTES:
        raise ModelError("the constants are past the 2 GiB that one ONNX file can hold")
    for result, name in zip(results, outputs, strict=True):
        exporter.nodes.append(helper.make_node("Identity", [result], [name]))
    ends = (_declarations(inputs, function.inputs), _declarations(outputs, function.outputs))
    nodes = [*exporter.extents.nodes, *exporter.nodes]
    graph = helper.make_graph(nodes, "graph", *ends, exporter.initializers)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=IR_VERSION, producer_name="strida"
    )


def _declarations(names: Sequence[str], values: Sequence[Value]) -> list[onnx.ValueInfoProto]:
    return [declared(name, value.spec) for name, value in zip(names, values, strict=True)]


class _Exporter(Writer):
    def __init__(self, inputs: Mapping[str, Shape], outputs: Sequence[str]) -> None:
        super().__init__(inputs, outputs)
        self.missing: set[str] = set()
        self._constants: dict[Value, str] = {}

    def write(self, function: Function, inputs: Sequence[str]) -> list[str]:
        function = run_passes(function, FOR_EXPORT)
        names = dict(zip(function.inputs, inputs, strict=True))
        for node in function.nodes:
            operands = [names.get(x) or self._constant(x) for x in node.inputs]
            try:
                results = self._node(node, operands)
            except Inexpressible as reason:
                self.missing.add(f"{node.op} {reason}".strip())
                results = [self.new_name() for _ in node.outputs]
            names.update(zip(node.outputs, results, strict=True))
        return [names.get(y) or self._constant(y) for y in function.outputs]

    def failing_unless(self, fits: int, results: list[str]) -> list[str]:
        """ONNX has no assertion, so the results depend on an index that is then out of range."""
        table, zero = self.constant([0]), self.new_name()
        inputs, name = [table, self.extents.vector([1 - fits])], "not built for these extents"
        self.nodes.append(helper.make_node("Gather", inputs, [zero], name=name))
        shapes = [self.add("Add", self.add("Shape", y), zero) for y in results]
        return [
            self.add("Reshape", *pair, allowzero=1) for pair in zip(results, shapes, strict=True)
        ]

    def _constant(self, value: Value) -> str:
        assert value.data is not None
        part = stored_part(value.data)
        if value not in self._constants:
            self._constants[value] = self.constant(part, value.dtype)
        name = self._constants[value]
        return name if part.shape == value.shape else self.expand(name, value.shape)

    def _node(self, node: Node, inputs: list[str]) -> list[str]:
        if node.op == "cond":
            then, otherwise = (self._branch(each, inputs[1:]) for each in node.attributes_as(Cond))
            return self.add_all(
                len(node.outputs), "If", inputs[0], then_branch=then, else_branch=otherwise
            )
        if node.op == "while_loop":
            return self._loop(node, inputs)
        if node.op == "scan":
            return self._scan(node, inputs)
        if node.op not in RULES:
            raise Inexpressible
        try:
            results = RULES[node.op](self, node, *inputs)
        except TracingError:  # The rule needs an extent as a number.
            raise Inexpressible("over a named extent, with these options") from None
        return [results] if isinstance(results, str) else list(results)

    def _subgraph(
        self,
        first_node: int,
        inputs: list[onnx.ValueInfoProto],
        results: list[str],
        specs: list[Spec],
    ) -> onnx.GraphProto:
        outputs = [self.add("Identity", result) for result in results]
        nodes, self.nodes = self.nodes[first_node:], self.nodes[:first_node]
        return helper.make_graph(
            nodes, self.new_name(), inputs, list(map(declared, outputs, specs))
        )

    def _branch(self, function: Function, captured: list[str]) -> onnx.GraphProto:
        first_node, specs = len(self.nodes), [y.spec for y in function.outputs]
        return self._subgraph(first_node, [], self.write(function, captured), specs)

    def _loop(self, node: Node, inputs: list[str]) -> list[str]:
        (test, body), count = node.attributes_as(While), len(node.outputs)
        starts = self.reshape(self.write(test, inputs)[0], ())
        specs = [Spec((), dtypes.INT64), Spec((), dtypes.BOOL), *(y.spec for y in node.outputs)]
        names, first_node = [self.new_name() for _ in specs], len(self.nodes)
        state = self.write(body, [*names[2:], *inputs[count:]])
        goes_on = self.reshape(self.write(test, [*state, *inputs[count:]])[0], ())
        graph = self._subgraph(
            first_node, list(map(declared, names, specs)), [goes_on, *state], specs[1:]
        )
        return self.add_all(count, "Loop", "", starts, *inputs[:count], body=graph)

    def _scan(self, node: Node, inputs: list[str]) -> list[str]:
        body, length, carried, scanned = node.attributes_as(Scan)
        count = carried + scanned
        given, specs = inputs[:count], [x.spec for x in body.inputs[:count]]
        if not scanned:  # ONNX takes the length from a scanned input.
            given.append(self.expand(self.constant(0), (length,)))
            specs.append(Spec((), dtypes.INT64))
        names, first_node = [self.new_name() for _ in specs], len(self.nodes)
        results = self.write(body, [*names[:count], *inputs[count:]])
        graph = self._subgraph(
            first_node, list(map(declared, names, specs)), results, [y.spec for y in body.outputs]
        )
        return self.add_all(len(results), "Scan", *given, body=graph, num_scan_inputs=scanned or 1)
