"""Changes to a parsed skeleton and its constants: a new last layer, and an open batch size."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from strida.core import weight_names
from strida.core.dtypes import Array
from strida.core.errors import ModelError
from strida.nn.initialisers import kaiming_uniform
from strida.nn.seeds import Seed
from strida.onnx import skeleton
from strida.onnx.messages import pb

CONVOLUTIONS = ("Conv", "ConvTranspose")
LINEAR = (*CONVOLUTIONS, "Gemm", "MatMul")
# What may follow the last layer, since it works for any number of classes.
INDIFFERENT = frozenset([
    "ArgMax", "AveragePool", "Cast", "Dropout", "Flatten", "GlobalAveragePool", "GlobalMaxPool",
    "Identity", "LogSoftmax", "MaxPool", "ReduceMax", "ReduceMean", "Relu", "Resize", "Sigmoid",
    "Softmax", "Squeeze", "Tanh", "Transpose", "Unsqueeze",
])  # fmt: skip
SCALING = ("Add", "Div", "Mul", "Sub")  # They may too, with a single number.
HEAD_GAIN = 3**-0.5  # As in a new layer of PyTorch's: within 1 / sqrt(inputs) of zero.


def _attribute(node: pb.NodeProto, name: str) -> int:
    return next((each.i for each in node.attribute if each.name == name), 0)


class _Change(NamedTuple):
    old: int
    new: int
    is_in_channels: bool

    def of(self, shape: Sequence[int]) -> list[int]:
        """Of the extents that equal the old number, the channels or the last are the classes."""
        places = [n for n, size in enumerate(shape) if size == self.old]
        place = 1 if self.is_in_channels and 1 in places else max(places, default=None)
        return [self.new if n == place else size for n, size in enumerate(shape)]


class Editor:
    def __init__(
        self,
        model: pb.ModelProto,
        constants: dict[str, Array],
        constant: Callable[[str], Array | None],
    ) -> None:
        """`constant` works out a value, unless that depends on the model's inputs."""
        self._constant = constant
        self.model, self.graph, self.constants = model, model.graph, constants
        self.producers = {name: node for node in self.graph.node for name in node.output}

    def content(self, ties: Mapping[str, str]) -> bytes:
        del self.graph.value_info[:]  # Its shapes are out of date.
        skeleton.tie(self.graph, self.constants, ties)
        skeleton.cut(self.graph, [y.name for y in self.graph.output], keeps_inputs=True)
        return skeleton.filled(self.model, self.constants)

    def _set_input(self, node: pb.NodeProto, position: int, value: Array) -> None:
        """It keeps its name, unless another node shares it, or did so in the file."""
        name = node.input[position]
        source = weight_names.source_of(name)
        if (
            source
            or name not in self.constants
            or sum(name in skeleton.reads(n) for n in self.graph.node) > 1
        ):
            fresh = (f"{source or name}_{n}" for n in itertools.count(1))
            name = next(
                each for each in fresh if each not in self.constants and each not in self.producers
            )
            node.input[position] = name
            self.graph.initializer.add(name=name)
        skeleton.keep_only(self.graph.input, lambda x: x.name != name)
        self.model.ir_version = max(self.model.ir_version, 4)  # Before, each had to be an input.
        self.constants[name] = value

    def _downstream(self, names: set[str]) -> list[pb.NodeProto]:
        """The nodes that read these values, other than by their shapes. It adds their results."""
        found = []
        for node in self.graph.node:
            if not names.isdisjoint(skeleton.reads(node)) and node.op_type != "Shape":
                found.append(node)
                names.update(node.output)
        return found

    def _last_linear_layer(self) -> pb.NodeProto:
        needed = {self.graph.output[0].name}
        nodes: list[pb.NodeProto] = list(self.graph.node)
        for node in reversed(nodes):
            if needed.isdisjoint(node.output):
                continue
            if node.op_type in LINEAR:
                weights = self._constant(node.input[1])
                if weights is None or weights.ndim < 2 or _attribute(node, "group") > 1:
                    raise ModelError(
                        f"its last {node.op_type} node has no plain weights of its own"
                    )
                return node
            needed |= skeleton.reads(node)
        raise ModelError(f"no {', '.join(LINEAR)} node leads to its first output")

    def replace_head(self, count: int, seed: Seed) -> None:
        head = self._last_linear_layer()
        old = self._constant(head.input[1])
        assert old is not None
        has_outputs_first = head.op_type == "Conv" or _attribute(head, "transB")
        axis = 0 if has_outputs_first else 1 if head.op_type == "ConvTranspose" else -1
        classes, *inputs = np.moveaxis(old, axis, 0).shape
        fresh = kaiming_uniform((count, *inputs), seed=seed, gain=HEAD_GAIN, dtype=old.dtype)
        self._set_input(head, 1, np.moveaxis(np.asarray(fresh), 0, axis))
        if len(head.input) > 2 and head.input[2]:
            self._set_input(head, 2, np.zeros(count, old.dtype))
        change, changed = _Change(classes, count, head.op_type in CONVOLUTIONS), set(head.output)
        for node in self._downstream(changed):
            self._follow_head(node, changed, change)
        for y in self.graph.output:
            dims = y.type.tensor_type.shape.dim if y.name in changed else ()
            for dim, size in zip(dims, change.of([dim.dim_value for dim in dims]), strict=True):
                if size != dim.dim_value:
                    dim.dim_value = size

    def _follow_head(self, node: pb.NodeProto, changed: set[str], change: _Change) -> None:
        others = [(n, name) for n, name in enumerate(node.input) if name and name not in changed]
        position, value = (others[0][0], self._constant(others[0][1])) if others else (0, None)
        op, size = node.op_type, 0 if value is None else value.size
        if op == "Add" and value is not None and size == change.old:
            self._set_input(node, position, np.zeros(change.of(value.shape or (1,)), value.dtype))
        elif op == "Reshape" and value is not None and (change.old in value or -1 in value[-1:]):
            self._set_input(node, position, np.array(change.of(value.tolist())))
        elif not (
            op in INDIFFERENT
            or (op in SCALING and size == 1)
            or (op == "Reshape" and value is None)
        ):
            raise ModelError(
                f"its last linear layer is followed by {op}, which may depend on the {change.old} "
                "outputs. If that layer is the head, end the model after it, with "
                f"load(..., outputs=[{node.input[0]!r}]); if it has no head, add one around `apply`"
            )

    def open_batch(self) -> int:
        """Returns the size that the batch had, or 0 if it was open."""
        inputs = [x for x in self.graph.input if x.name not in self.constants]
        firsts = [dim for x in inputs for dim in x.type.tensor_type.shape.dim[:1]]
        batch = firsts[0].dim_value if firsts else 0
        if batch <= 0:
            return 0
        batched = {x.name for x in inputs}
        for node in self._downstream(batched):
            shape = self._constant(node.input[-1]) if node.op_type == "Reshape" else None
            if shape is not None and shape[:1].tolist() == [batch]:
                # -1 takes what is left over, and 0 the input's own extent.
                self._set_input(node, 1, np.array([0 if -1 in shape else -1, *shape[1:]]))
                skeleton.keep_only(node.attribute, lambda each: each.name != "allowzero")
        for dim in (
            *firsts,
            *(d for y in self.graph.output for d in y.type.tensor_type.shape.dim[:1]),
        ):
            if dim.dim_value == batch:
                dim.dim_param = "batch"
        return int(batch)
