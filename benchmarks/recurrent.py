"""ONNX's recurrent layers beside ONNX Runtime."""

import functools
import itertools
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from benchmarks import peers
from benchmarks.networks import Network, race
from benchmarks.options import Options
from benchmarks.peers.onnx_model import IR_VERSION, OPSET
from benchmarks.report import Report, with_threads

STEPS, HIDDEN_SIZES, BATCHES = 200, (128, 256), (1, 16)
NOTE = (
    f"Float32, {STEPS} steps, with as many input features as hidden ones. The speed-up is ONNX "
    "Runtime's time over strida's, and results are checked against it."
)


class Recurrent(NamedTuple):
    name: str
    op: str
    gates: int
    directions: int
    attributes: dict


LAYERS = (
    Recurrent("bidirectional LSTM", "LSTM", 4, 2, {"direction": "bidirectional"}),
    Recurrent("GRU", "GRU", 3, 1, {"linear_before_reset": 1}),  # As PyTorch exports it.
    Recurrent("GRU with reset first", "GRU", 3, 1, {}),  # ONNX's default.
)


def model(layer: Recurrent, hidden: int) -> bytes:
    rng, rows = np.random.default_rng(0), layer.gates * hidden
    shapes = {"w": (rows, hidden), "r": (rows, hidden), "b": (2 * rows,)}
    weights = [
        numpy_helper.from_array(
            np.float32(rng.uniform(-1, 1, (layer.directions, *shape)) / hidden**0.5), name
        )
        for name, shape in shapes.items()
    ]
    node = helper.make_node(layer.op, ["x", *shapes], ["y"], hidden_size=hidden, **layer.attributes)
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ("steps", "batch", hidden))
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, None)
    graph = helper.make_graph([node], layer.op, [x], [y], weights)
    opsets = [helper.make_opsetid("", OPSET)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION).SerializeToString()


def sequences(batch: int, hidden: int) -> list[np.ndarray]:
    return [np.random.default_rng(1).standard_normal((STEPS, batch, hidden), np.float32)]


def run(options: Options, report: Report) -> None:
    chosen = {"onnxruntime"}.intersection(options.peers)
    engines = {peers.TITLES[name]: peers.load(name) for name in chosen}
    for threads in options.threads:
        table = report.table(with_threads("Recurrent layers", threads), NOTE, {"speed-up": min})
        for layer, hidden, batch in itertools.product(LAYERS, HIDDEN_SIZES, BATCHES):
            network = Network(
                f"{layer.name} h{hidden} n{batch}",
                functools.partial(model, layer, hidden),
                functools.partial(sequences, batch, hidden),
            )
            if options.selects(network.name):
                table.add(network.name, race(network, engines, threads))
        table.print_summary()
