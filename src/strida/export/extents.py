"""Expressions over named extents, as ONNX nodes that start from the inputs' shapes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from strida.core.dims import Dim, Expression, Real
from strida.core.dims.scope import in_order
from strida.core.errors import ModelError

SAME = {
    "add": "Add", "both": "Mul", "max": "Max", "min": "Min", "mod": "Mod", "mul": "Mul",
    "opaque": "Identity", "pow": "Pow", "sub": "Sub", "truediv": "Div",
}  # fmt: skip


class ExtentNodes:
    """They go before all other nodes, where every subgraph can read them.

    Each value is a vector of one element: int64 for a `Dim`, and double for a `Real`.
    """

    def __init__(self, inputs: Mapping[str, Sequence[object]], new_name: Callable[[], str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._new_name = new_name
        self._names: dict[int, str] = {}
        self._axes: dict[int, tuple[str, int]] = {
            extent.number: (name, axis)
            for name, shape in inputs.items()
            for axis, extent in enumerate(shape)
            if isinstance(extent, Dim)
        }

    def vector(self, numbers: list[Any], is_real: bool = False) -> str:
        return self._add("Concat", *(self._value(x, is_real) for x in numbers), axis=0)

    def _add(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(op, inputs, [name := self._new_name()], **attributes))
        return name

    def _value(self, x: Any, is_real: bool = False) -> str:
        if not isinstance(x, Expression):
            array = np.array([x], np.float64 if is_real else np.int64)
            return self._add("Constant", value=numpy_helper.from_array(array))
        for each in in_order([x], self._names):
            self._names[each.number] = self._written(each)
        name = self._names[x.number]
        return (
            self._add("Cast", name, to=TensorProto.DOUBLE) if is_real and type(x) is Dim else name
        )

    def _written(self, x: Expression) -> str:
        if x.op == "symbol":
            source, axis = self._axes[x.number]
            return self._add("Shape", source, start=axis, end=axis + 1)
        if x.op == "polynomial":
            terms = [self._joined("Mul", [self._value(factor), *map(self._names.__getitem__, term)])
                     for term, factor in x.terms.items()]  # fmt: skip
            return self._joined("Add", terms)
        is_real = type(x) is Real or any(isinstance(n, float | Real) for n in x.operands)
        return self._operation(x.op, *(self._value(n, is_real) for n in x.operands))

    def _joined(self, op: str, names: list[str]) -> str:
        return functools.reduce(functools.partial(self._add, op), names)

    def _operation(self, op: str, *operands: str) -> str:
        add, a = self._add, operands[0]
        match op:
            case "floordiv":  # ONNX's division rounds toward zero.
                return add("Div", add("Sub", a, add("Mod", *operands)), operands[1])
            case "real_floordiv":
                return add("Floor", add("Div", *operands))
            case "real_mod":
                whole = self._operation("real_floordiv", *operands)
                return add("Sub", a, add("Mul", whole, operands[1]))
            case "less":
                return add("Cast", add("Less", *operands), to=TensorProto.INT64)
            case "differ":
                return add("Cast", add("Not", add("Equal", *operands)), to=TensorProto.INT64)
            case "choose":
                return add("Where", add("Cast", a, to=TensorProto.BOOL), *operands[1:])
            case "floor":
                return add("Cast", add("Floor", a), to=TensorProto.INT64)
            case "float32":
                return add("Cast", add("Cast", a, to=TensorProto.FLOAT), to=TensorProto.DOUBLE)
        if op not in SAME:
            raise ModelError(f"ONNX has no counterpart for the {op} of an extent")
        return add(SAME[op], *operands)
