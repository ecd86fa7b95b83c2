"""What the names and notes in a file from PyTorch say about the parameters of its network."""

import re
from collections.abc import Hashable
from functools import cached_property

from strida.onnx.messages import pb

# A tensor that the forward code made or captured, in a file of the TorchScript exporter.
LITERAL_NAME = re.compile(r"(.*/)?Constant(_\d+)?_output_0")
# Any other tensor that is no module's attribute, such as a weight that the exporter transposed.
GENERATED_NAME = re.compile(r"(onnx::\w+_|val_)?\d+")
# The torch.export exporter notes each node's call, in which parameters and buffers are marked.
CALL_KEY = "pkg.torch.onnx.fx_node"
PARAMETER, BUFFER = re.compile(r"%p_(\w+)"), re.compile(r"%b_(\w+)")
LATER_CALL = re.compile(r"_\d+(?=/)")  # As in "/block/linear_1/MatMul".


def is_pytorch(model: pb.ModelProto) -> bool:
    return bool(model.producer_name == "pytorch")


def is_generated(name: str) -> bool:
    return bool(LITERAL_NAME.fullmatch(name) or GENERATED_NAME.fullmatch(name))


def has_scope(node: pb.NodeProto) -> bool:
    """The TorchScript exporter names a node by the path of its module."""
    return bool(node.name.startswith("/"))


def _call(node: pb.NodeProto) -> str:
    return next((entry.value for entry in node.metadata_props if entry.key == CALL_KEY), "")


def parameter_read(node: pb.NodeProto, position: int) -> str | None:
    """The parameter behind this input, if the file notes it. A call has its bias last."""
    names = PARAMETER.findall(_call(node))
    if not names or position > 2:
        return None
    return str(names[-1] if position == 2 or node.op_type == "Add" else names[0])


class Owners:
    """Tells which inputs of a graph's nodes are one parameter."""

    def __init__(self, graph: pb.GraphProto) -> None:
        self._graph = graph

    @cached_property
    def _node_names(self) -> set[str]:
        return {node.name for node in self._graph.node}

    def of(self, node: pb.NodeProto, position: int) -> Hashable:
        """Equal for the calls of one module, and None if the file does not say."""
        if not has_scope(node):
            return parameter_read(node, position)
        first_call = LATER_CALL.sub("", node.name)
        return first_call if first_call in self._node_names else node.name, position


class ModuleAttributes:
    """Tells which initializers were the parameters of modules, and which their buffers."""

    def __init__(self, model: pb.ModelProto) -> None:
        calls = " ".join(map(_call, model.graph.node))
        self._parameters, self._buffers = set(PARAMETER.findall(calls)), set(BUFFER.findall(calls))
        self._is_pytorch = is_pytorch(model)
        self._read_without_parameters = {
            name
            for node in model.graph.node
            if (call := _call(node)) and not PARAMETER.search(call)
            for name in node.input
        }

    def is_parameter(self, name: str) -> bool:
        return _identifier(name) in self._parameters

    def is_buffer(self, name: str) -> bool:
        return _identifier(name) in self._buffers

    def is_without_parameters(self, name: str) -> bool:
        """Whether a call reads it that is noted to have no parameter among its arguments."""
        return name in self._read_without_parameters

    def may_be_parameter(self, name: str) -> bool:
        """The TorchScript exporter names parameters and buffers alike, and makes no notes."""
        return self._is_pytorch and not self._parameters and not is_generated(name)


def _identifier(name: str) -> str:
    return re.sub(r"\W", "_", name).lower()
