"""Collects the nodes and initializers of an ONNX graph."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from strida.core.dims import Real, has_dims
from strida.core.dims.text import names_in
from strida.core.dtypes import DType, DTypeLike
from strida.core.onnx_types import code_of
from strida.core.spec import Shape, Spec
from strida.export.extents import ExtentNodes

# rule(writer, node, *inputs) writes a node, and gives the names of its results.
ExportRule: TypeAlias = Callable[..., str | Sequence[str]]


class Inexpressible(Exception):
    """ONNX has nothing for an operator, or for the way in which it is used."""


def declared(name: str, spec: Spec) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, code_of(spec.dtype), names_in(spec.shape))


class Writer:
    """Values are known by their names. A subgraph's nodes are cut from the end of `nodes`."""

    def __init__(self, inputs: Mapping[str, Shape], outputs: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        taken = {*inputs, *outputs}
        self._names = (name for n in itertools.count() if (name := f"t{n}") not in taken)
        self.extents = ExtentNodes(inputs, self.new_name)

    def new_name(self) -> str:
        return next(self._names)

    def add_all(self, count: int, op: str, *inputs: str, **attributes: Any) -> list[str]:
        outputs = [self.new_name() for _ in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, **attributes))
        return outputs

    def add(self, op: str, *inputs: str, **attributes: object) -> str:
        return self.add_all(1, op, *inputs, **attributes)[0]

    def constant(self, value: object, dtype: DTypeLike = np.int64) -> str:
        """A number or a vector may hold expressions over named extents."""
        if has_dims(value):
            numbers = list(value) if isinstance(value, tuple | list) else [value]
            vector = self.extents.vector(numbers, any(isinstance(n, Real) for n in numbers))
            vector = self.cast(vector, np.dtype(dtype))
            return vector if isinstance(value, tuple | list) else self.reshape(vector, ())
        self.initializers.append(numpy_helper.from_array(np.asarray(value, dtype), self.new_name()))
        return str(self.initializers[-1].name)

    def cast(self, x: str, dtype: DType) -> str:
        return self.add("Cast", x, to=code_of(dtype))

    def reshape(self, x: str, shape: Shape) -> str:
        return self.add(
            "Reshape", x, self.constant(shape), allowzero=int(has_dims(shape) or 0 in shape)
        )

    def expand(self, x: str, shape: Shape) -> str:
        return self.add("Expand", x, self.constant(shape))

    def permute(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self.add("Transpose", x, perm=list(order))
