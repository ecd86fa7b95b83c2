"""A case as an ONNX model with static shapes, for ONNX Runtime and OpenVINO."""

from onnx import NodeProto, TensorProto, helper

from benchmarks.cases import Case, Layer

OPSET = 17
IR_VERSION = 8


def stored_order_model(case: Case) -> bytes:
    """From buffer "x" to buffer "y", both with their axes in memory order.

    ONNX pools only N, C, ... tensors. Channels-last data gets transposes, as in a model exported
    from Keras, and the runtime's optimiser is free to fold them into its kernel.
    """
    if not case.channels_last:
        return channels_first_model(case)
    rank = case.layer.rank
    nodes = [
        helper.make_node("Transpose", ["x"], ["planes"], perm=[0, rank + 1, *range(1, rank + 1)]),
        pooling_node(case.layer, "planes", "pooled"),
        helper.make_node("Transpose", ["pooled"], ["y"], perm=[0, *range(2, rank + 2), 1]),
    ]
    shapes = case.stored_shape(case.input_shape), case.stored_shape(case.output_shape)
    return serialise(nodes, *shapes)


def channels_first_model(case: Case) -> bytes:
    return serialise([pooling_node(case.layer, "x", "y")], case.input_shape, case.output_shape)


def pooling_node(layer: Layer, source: str, result: str) -> NodeProto:
    if layer.op == "global":
        return helper.make_node("GlobalAveragePool", [source], [result])
    geometry = {
        "kernel_shape": [layer.window] * layer.rank,
        "strides": [layer.stride] * layer.rank,
        "pads": [layer.padding] * 2 * layer.rank,
    }
    if layer.op == "max":
        return helper.make_node("MaxPool", [source], [result], **geometry)
    return helper.make_node("AveragePool", [source], [result], count_include_pad=1, **geometry)


def serialise(nodes: list[NodeProto], x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> bytes:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, x_shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, y_shape)
    graph = helper.make_graph(nodes, "pool", [x], [y])
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()
