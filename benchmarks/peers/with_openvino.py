"""OpenVINO, sharing the input and a ready output so that it copies and allocates none."""

import numpy as np
import openvino as ov
from openvino.preprocess import PrePostProcessor

from benchmarks.cases import Case
from benchmarks.peers.onnx_model import channels_first_model, stored_order_model
from benchmarks.timing import Call, fastest

CORE = ov.Core()


def forward(case: Case, x: np.ndarray, threads: int) -> Call:
    models = [CORE.read_model(stored_order_model(case))]
    if case.channels_last:
        models.append(with_layout_preprocessing(case))
    return fastest([bind(compile_model(model, threads), case, x) for model in models])


def with_layout_preprocessing(case: Case) -> ov.Model:
    """OpenVINO's own way to declare channels-last buffers."""
    pooled = "DHW"[-case.layer.rank :]
    processor = PrePostProcessor(CORE.read_model(channels_first_model(case)))
    for port in (processor.input(), processor.output()):
        port.tensor().set_layout(ov.Layout(f"N{pooled}C"))
        port.model().set_layout(ov.Layout(f"NC{pooled}"))
    return processor.build()


def compile_model(model: ov.Model, threads: int) -> ov.CompiledModel:
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": threads,
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the processor has it
        "ENABLE_CPU_PINNING": False,  # it would pin the calling thread, which all contenders share
    }
    return CORE.compile_model(model, "CPU", settings)


def bind(model: ov.CompiledModel, case: Case, x: np.ndarray) -> Call:
    y = case.make_output()
    request = model.create_infer_request()
    request.set_input_tensor(ov.Tensor(case.stored(x), shared_memory=True))
    request.set_output_tensor(ov.Tensor(case.stored(y), shared_memory=True))

    def call() -> np.ndarray:
        request.infer(share_outputs=True)
        return y

    return call


def network(model: bytes, arrays: list[np.ndarray], threads: int) -> Call:
    request = compile_model(CORE.read_model(model), threads).create_infer_request()
    return lambda: request.infer(arrays, share_inputs=True, share_outputs=True)[0]
