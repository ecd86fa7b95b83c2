"""What a session costs beside its steady runs: a call, new shapes, starting, and memory."""

import compileall
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from onnx import helper

import strida as sd
from benchmarks import feeds, models, peers, probes
from benchmarks.checks import check_close
from benchmarks.feeds import Feeds
from benchmarks.options import Options
from benchmarks.peers.onnx_model import serialise
from benchmarks.probes.many_shapes import CALLERS, SHAPES
from benchmarks.probes.new_shapes import KINDS
from benchmarks.report import Report, with_threads
from benchmarks.streams import ENGINES
from benchmarks.timing import best_times

STARTS = 3
PICTURE = (1, 3, 224, 224)
FIRST_REQUESTS = {
    "ResNet-50": (partial(models.resnet, 50), lambda: {"x": models.pictures(*PICTURE)[0]}),
    "ViT-S": (models.vit_small, lambda: {"pixel_values": models.pictures(*PICTURE)[0]}),
    "MiniLM": (models.minilm, lambda: feeds.minilm_tokens(32)),
    "SmolLM2-135M": (models.smollm2, lambda: feeds.smollm2_step(past=0, tokens=32)),
}

CALL_NOTE = "`session.run` for a Relu of 8 numbers."
SHAPES_NOTE = (
    "A new process with an empty disk cache warms up on every other shape of a range, at batch 1. "
    "Each shape between those is then timed on its first call, and repeated. Times are means, and "
    "ratios are new over repeated. Results are checked against ORT's."
)
START_NOTE = (
    f"From the start of the process to the first result; the best of {STARTS}. strida starts with "
    "an empty disk cache, and then with the one that this left. Memory is the resident peak."
)
MEMORY_NOTE = f"{CALLERS} threads send one ResNet-18 session {SHAPES:,} sizes of picture."


def run(options: Options, report: Report) -> None:
    peers.switch_telemetry_off()
    threads = max(options.threads)
    for section in (report_call, report_new_shapes, report_starts, report_memory):
        section(options, threads, report)


def report_call(options: Options, threads: int, report: Report) -> None:
    if not options.selects(name := "one node"):
        return
    model = serialise([helper.make_node("Relu", ["x"], ["y"])], (1, 8), (1, 8))
    request = {"x": models.pictures(1, 8)[0]}
    calls = {
        title: partial(models.session(engine, model, threads).run, None, request)
        for title, engine in ENGINES.items()
    }
    check_close(name, calls["strida"]()[0], calls["ORT"]()[0], 0)
    figures = {f"{title} us": seconds * 1e6 for title, seconds in best_times(calls).items()}
    table = report.table(with_threads("A session's call", threads), CALL_NOTE)
    table.add(name, figures | {"us more": figures["strida us"] - figures["ORT us"]})


def report_new_shapes(options: Options, threads: int, report: Report) -> None:
    title = with_threads("A new shape over the same shape repeated", threads)
    table = report.table(title, SHAPES_NOTE, {"ratio": max})
    for kind in KINDS:
        if options.selects(name := f"new shape: {kind}"):
            KINDS[kind].model()  # A missing export is reported here, not by a failing probe.
            with TemporaryDirectory() as cache:
                settings = {"STRIDA_CACHE_DIR": cache}
                table.add(name, probes.run("new_shapes", [kind, threads], settings))
    table.print_summary()


def report_starts(options: Options, threads: int, report: Report) -> None:
    table = report.table(with_threads("First result", threads), START_NOTE, {"warm over ORT": max})
    for network, (model, request) in FIRST_REQUESTS.items():
        if options.selects(name := f"start: {network}"):
            table.add(name, measure_starts(model(), request(), threads))
    table.print_summary()


def measure_starts(model: bytes | str, request: Feeds, threads: int) -> dict[str, float]:
    compileall.compile_dir(Path(sd.__file__).parent, quiet=1)  # As pip has done for the peer.
    with TemporaryDirectory() as folder:
        path = model if isinstance(model, str) else Path(folder, "model.onnx")
        if isinstance(model, bytes):
            path.write_bytes(model)
        np.savez(saved := Path(folder, "request.npz"), **request)

        def start(title: str, cache: int) -> tuple[float, float]:
            began, settings = time.time(), {"STRIDA_CACHE_DIR": f"{folder}/{cache}"}
            figures = probes.run("first_result", [ENGINES[title], path, saved, threads], settings)
            return figures["finished"] - began, figures["peak"] / 2**20

        turns = [(start("ORT", n), start("strida", n), start("strida", n)) for n in range(STARTS)]
    (theirs, their_peak), (cold, _), (warm, peak) = map(min, zip(*turns, strict=True))
    return {
        "ORT s": theirs,
        "empty cache s": cold,
        "warm cache s": warm,
        "warm over ORT": warm / theirs,
        "ORT MiB": their_peak,
        "warm MiB": peak,
    }


def report_memory(options: Options, threads: int, report: Report) -> None:
    table = report.table(with_threads("Memory over many shapes", threads), MEMORY_NOTE)
    for title, engine in ENGINES.items():
        if options.selects(name := f"memory: {title}"):
            table.add(name, probes.run("many_shapes", [engine, threads]))
