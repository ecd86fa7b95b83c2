"""What a session costs beside its steady runs: starting, memory, and shapes that keep changing."""

import compileall
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import strida as sd
from benchmarks import models, peers, probes
from benchmarks.options import Options
from benchmarks.probes.new_shapes import CALLS, KINDS
from benchmarks.report import Report

OURS, THEIRS = "strida.onnx", "onnxruntime"
STARTS = 5
START_NOTE = f"From the start of the process to the first result; the best of {STARTS}."
SHAPES_NOTE = (
    f"The total of {CALLS} calls, each with a new shape. Another process has filled the disk cache "
    "from other shapes. Memory is strida's, resident."
)


def run(options: Options, report: Report) -> None:
    peers.switch_telemetry_off()
    threads = max(options.threads)
    if options.selects("ResNet-18 start"):
        report_starts(report, threads)
    table = report.table("Changing shapes", SHAPES_NOTE)
    for kind in filter(options.selects, KINDS):
        probes.run("new_shapes", [OURS, kind, threads, "others"])
        ours, theirs = (
            probes.run("new_shapes", [each, kind, threads, "timed"]) for each in (OURS, THEIRS)
        )
        figures = {"strida s": ours["seconds"], "ORT s": theirs["seconds"]}
        figures["over ORT"] = ours["seconds"] / theirs["seconds"]
        table.add(
            kind, figures | {f"MiB {when}": ours[when] / 2**20 for when in ("halfway", "end")}
        )


def report_starts(report: Report, threads: int) -> None:
    compileall.compile_dir(Path(sd.__file__).parent, quiet=1)  # As pip has done for the peer.
    with TemporaryDirectory() as folder:
        (path := Path(folder, "model.onnx")).write_bytes(models.resnet(18))

        def start(engine: str, cache: int) -> tuple[float, float]:
            began, settings = time.time(), {"STRIDA_CACHE_DIR": f"{folder}/{cache}"}
            figures = probes.run("first_result", [engine, path, threads], settings)
            return figures["finished"] - began, figures["peak"] / 2**20

        turns = [(start(THEIRS, n), start(OURS, n), start(OURS, n)) for n in range(STARTS)]
    theirs, cold, warm = map(min, zip(*turns, strict=True))
    table = report.table("ResNet-18's first result", START_NOTE)
    for name, (seconds, peak) in {"ORT": theirs, "empty cache": cold, "warm cache": warm}.items():
        ratios = {
            "over ORT": seconds / theirs[0],
            "peak MiB": peak,
            "MiB over ORT": peak / theirs[1],
        }
        table.add(name, {"seconds": seconds} | ratios)
