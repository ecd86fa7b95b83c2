"""Whole networks beside ONNX Runtime and OpenVINO."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

import strida as sd
from benchmarks import models, peers
from benchmarks.checks import check_close
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.timing import Call, best_times

ENGINES = ("onnxruntime", "openvino")
RELATIVE_ERROR = 1e-4
NOTE = (
    "Float32 at batch 1, with default settings. The peers get fixed shapes. The ResNets, MiniLM "
    "and the OCR models have real weights, and the rest random ones. The speed-up is the "
    "faster peer's time over strida's. Results are checked against the first peer's."
)
RECENT_NOTE = (
    "Float32 at batch 1, with default settings, as PyTorch exports them, with seeded random "
    "weights. Pictures are 224 pixels square, and 640 for the YOLOv8n architecture, which stops "
    "before non-maximum suppression. The peers get fixed shapes. The speed-up is the faster "
    "peer's time over strida's. Results are checked against the first peer's."
)


class Network(NamedTuple):
    name: str
    build: Callable[[], bytes]
    inputs: Callable[[], list[np.ndarray]]


def _classifier(name: str, build: Callable, argument: object) -> Network:
    return Network(
        name, functools.partial(build, argument), lambda: models.pictures(1, 3, 224, 224)
    )


NETWORKS = (
    _classifier("ResNet-18", models.resnet, 18),
    _classifier("ResNet-50", models.resnet, 50),
    _classifier("VGG-19", models.light, "vgg19"),
    _classifier("SqueezeNet", models.light, "squeezenet"),
    _classifier("Inception v1", models.light, "inception_v1"),
    Network("OCR detector", lambda: models.rapidocr("det"), lambda: models.pages(640, 640)),
    Network("MiniLM", models.minilm, lambda: models.sentences(1, 128)),
)
OTHERS = (
    _classifier("AlexNet", models.light, "bvlc_alexnet"),
    _classifier("DenseNet-121", models.light, "densenet121"),
    _classifier("Inception v2", models.light, "inception_v2"),
    _classifier("ShuffleNet", models.light, "shufflenet"),
    Network("OCR recogniser", lambda: models.rapidocr("rec"), lambda: models.pages(320, 48)),
)
RECENT = tuple(
    Network(
        name,
        functools.partial(models.vision, folder),
        functools.partial(models.pictures, 1, 3, side, side),
    )
    for folder, (name, side) in models.VISION.items()
)
TABLES = (
    ("Networks", NOTE, NETWORKS),
    ("Other networks", NOTE, OTHERS),
    ("Recent vision networks", RECENT_NOTE, RECENT),
)


def chosen(options: Options, networks: tuple[Network, ...]) -> Iterator[Network]:
    return (network for network in networks if options.selects(network.name))


def in_strida(model: bytes, arrays: list[np.ndarray], threads: int) -> Call:
    settings = sd.onnx.SessionOptions(intra_op_num_threads=threads)
    session = sd.onnx.InferenceSession(model, settings)
    feeds = {x.name: array for x, array in zip(session.get_inputs(), arrays, strict=True)}
    return lambda: session.run(None, feeds)[0]


def run(options: Options, report: Report) -> None:
    engines = {peers.TITLES[name]: peers.load(name) for name in ENGINES if name in options.peers}
    for threads in options.threads:
        for title, note, networks in TABLES:
            table = report.table(with_threads(title, threads), note, {"speed-up": min})
            for network in chosen(options, networks):
                table.add(network.name, race(network, engines, threads))
            table.print_summary()
    if len(options.threads) > 1:
        report_scaling(options, report)


def report_scaling(options: Options, report: Report) -> None:
    table = report.table("Networks, by threads", "The counts of threads take turns in one run.")
    fewest, most = min(options.threads), max(options.threads)
    for network in chosen(options, NETWORKS):
        model, arrays = network.build(), network.inputs()
        seconds = best_times({f"on {n}": in_strida(model, arrays, n) for n in (fewest, most)})
        gain = seconds[f"on {fewest}"] / seconds[f"on {most}"]
        table.add(network.name, milliseconds(seconds) | {"speed-up": gain})


def race(network: Network, engines: dict, threads: int) -> dict[str, float]:
    model, arrays = network.build(), network.inputs()
    ours = in_strida(model, arrays, threads)
    if not engines:
        return milliseconds(best_times({"strida": ours}))
    fixed = models.with_fixed_shapes(model, arrays)
    calls = {title: peer.network(fixed, arrays, threads) for title, peer in engines.items()}
    expected = next(iter(calls.values()))()
    check_close(network.name, ours(), expected, RELATIVE_ERROR * np.abs(expected).max())
    seconds = best_times({"strida": ours} | calls)
    return milliseconds(seconds) | {"speed-up": min(map(seconds.get, calls)) / seconds["strida"]}
