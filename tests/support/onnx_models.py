"""Small ONNX models from text, and their comparison with ONNX Runtime."""

import io
import warnings

import numpy as np
import onnx
import onnxruntime as ort

import strida as sd
from tests.support.onnx_cases import assert_close

ort.disable_telemetry_events()
ort.set_default_logger_severity(3)


def model_of(text, opset=17, **constants):
    domains = f'"": {opset}, "ai.onnx.preview": 1, "com.microsoft": 1, "local": 1'
    header = f"<ir_version: 10, opset_import: [{domains}]>"
    model = onnx.parser.parse_model(f"{header}\n{text}")
    for name, value in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), name))
    return model


def single(node, opset, inputs, outputs="y", **constants):
    declared = ", ".join(f"float[] {name.strip()}" for name in outputs.split(",") if name.strip())
    used = {name: value for name, value in constants.items() if name in node}
    return model_of(f"g ({inputs}) => ({declared}) {{ {outputs} = {node} }}", opset, **used)


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def fed(session, arrays):
    return session.run(None, dict(zip([x.name for x in session.get_inputs()], arrays, strict=True)))


def in_onnxruntime(model, *arrays):
    return fed(
        ort.InferenceSession(model if isinstance(model, bytes) else model.SerializeToString()),
        arrays,
    )


def assert_agrees(model, *feeds, device=None):
    """Each of the feeds is a list of inputs. One session takes them all."""
    session = sd.onnx.InferenceSession(model, device=device)
    for arrays in feeds:
        assert_close(fed(session, arrays), in_onnxruntime(model, *arrays), 1e-4, 1e-5)


def from_pytorch(network, x):
    """As the TorchScript exporter writes it."""
    import torch

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (torch.tensor(x),),
            file := io.BytesIO(),
            dynamo=False,
            input_names=["x"],
        )
    return onnx.load_from_string(file.getvalue())


def node_model(op, inputs, feeds, outputs=1, opset=17, **attributes):
    """One node, which gets those of its named inputs that are among the feeds, in any shape."""
    helper, (domain, _, name) = onnx.helper, op.rpartition(".")
    given = " ".join(each if each in feeds else "" for each in inputs.split()).rstrip().split(" ")
    results = [f"y{n}" for n in range(outputs)]
    declared = [
        helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), [None] * x.ndim)
        for n, x in feeds.items()
    ]
    node = helper.make_node(name, given, results, domain=domain, **attributes)
    graph = helper.make_graph(
        [node], "g", declared, list(map(helper.make_empty_tensor_value_info, results))
    )
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
