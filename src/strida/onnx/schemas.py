"""The functions by which ONNX defines some operators. Only this needs the slow `import onnx`."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from onnx import helper

from strida.core.errors import ModelError
from strida.core.onnx_types import code_of
from strida.core.spec import Spec
from strida.onnx.description import OnnxNode


class Schema:
    def __init__(self, node: OnnxNode) -> None:
        self.node, (self.domain, _, self.name) = node, node.op.rpartition(".")
        key = self.name, node.opset, self.domain
        self._schema: Any = onnx.defs.get_schema(*key) if onnx.defs.has(*key) else None

    @property
    def has_plain_function(self) -> bool:
        return bool(self._schema and self._schema.has_function)

    @property
    def has_typed_function(self) -> bool:
        return bool(self._schema and self._schema.has_context_dependent_function)

    def with_defaults(
        self, given: Mapping[str, onnx.AttributeProto]
    ) -> dict[str, onnx.AttributeProto]:
        defined = self._schema.attributes
        if unknown := given.keys() - defined.keys():
            raise ModelError(
                f"{self.node} has attributes that ONNX does not define: {sorted(unknown)}"
            )
        defaults = {name: each.default_value for name, each in defined.items()}
        return {name: default for name, default in defaults.items() if default.type} | dict(given)

    def plain_function(self) -> onnx.FunctionProto:
        version = max(self._schema.function_opset_versions)
        return _parsed(self._schema.get_function_with_opset_version(version))

    def written_node(self, attributes: Mapping[str, onnx.AttributeProto]) -> bytes:
        written = helper.make_node(
            self.name, self.node.inputs, self.node.outputs, domain=self.domain
        )
        for name, attribute in self.with_defaults(attributes).items():
            written.attribute.append(attribute)
            written.attribute[-1].name = name
        return bytes(written.SerializeToString())

    def typed_function(self, inputs: Sequence[Spec | None]) -> onnx.FunctionProto:
        types = [
            helper.make_tensor_type_proto(code_of(x.dtype), x.shape) if x else onnx.TypeProto()
            for x in inputs
        ]
        try:
            body = self._schema.get_context_dependent_function_with_opset_version(
                max(self._schema.context_dependent_function_opset_versions),
                self.node.unexpanded,
                [each.SerializeToString() for each in types],
            )
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ModelError(f"ONNX cannot define it: {error}") from None
        if not (function := _parsed(body)).node:
            raise ModelError(f"ONNX does not define it for the inputs {[str(x) for x in inputs]}")
        return function


def _parsed(content: bytes) -> onnx.FunctionProto:
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(content)
    return function
