"""ONNX Runtime, bound to the input and to a ready output so that it copies and allocates none."""

import numpy as np
import onnxruntime as ort

from benchmarks.cases import Case
from benchmarks.peers.onnx_model import stored_order_model
from benchmarks.timing import Call, fastest

ort.disable_telemetry_events()

# The highest level repacks channels into blocks. That pays off over a whole network, but for
# one layer it can cost more than it saves, so the level below is tried too.
LEVELS = (
    ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
    ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
)


def forward(case: Case, x: np.ndarray, threads: int) -> Call:
    model = stored_order_model(case)
    return fastest([bind(open_session(model, level, threads), case, x) for level in LEVELS])


def open_session(
    model: bytes, level: ort.GraphOptimizationLevel, threads: int
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.graph_optimization_level = level
    return ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def bind(session: ort.InferenceSession, case: Case, x: np.ndarray) -> Call:
    y = case.make_output()
    binding = session.io_binding()
    binding.bind_cpu_input("x", case.stored(x))
    binding.bind_output("y", "cpu", 0, np.float32, case.stored(y).shape, y.ctypes.data)

    def call() -> np.ndarray:
        session.run_with_iobinding(binding)
        return y

    return call


def network(model: bytes, arrays: list[np.ndarray], threads: int) -> Call:
    session = open_session(model, LEVELS[0], threads)
    feeds = {x.name: array for x, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feeds)[0]
