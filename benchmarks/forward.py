"""The forward pass of each network layer, beside every runtime that could run it."""

from contextlib import nullcontext

import numpy as np

import strida as sd
from benchmarks import calls, peers
from benchmarks.cases import Case, selected_cases
from benchmarks.checks import check_output, checked_note
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.streaming import streamer
from benchmarks.timing import Call, best_times

PEERS = ("torch", "compile", "onnxruntime", "openvino")
RIVALS = ("PyTorch", "ORT", "OpenVINO")
RATIOS = {"vs fastest": min, "vs compile": min, "x stream": max}
NOTE = (
    'Float32. "vs" is a peer\'s time over strida\'s, so higher is better; "fastest" is the best '
    'of eager PyTorch, ONNX Runtime (ORT) and OpenVINO among those run. "x stream" is strida\'s '
    "time over that of a loop that only reads the input and writes as many bytes as the result."
)


def run(options: Options, report: Report) -> None:
    names = [name for name in options.peers if name in PEERS]
    note = f"{NOTE} {checked_note('PyTorch' if names else None)}"
    for threads in options.threads:
        sd.set_num_threads(threads)
        table = report.table(with_threads("Forward", threads), note, RATIOS)
        for case in selected_cases(options):
            with peers.load("torch").inference_mode() if names else nullcontext():
                seconds = measure(case, names, threads)
            table.add(case.name, milliseconds(seconds) | ratios(seconds), case.groups)
        table.print_summary()


def measure(case: Case, names: list[str], threads: int) -> dict[str, float]:
    x = case.make_input()
    contenders = {"strida": calls.forward(case.layer, x)}
    for name in names:
        contenders[peers.TITLES[name]] = peers.load(name).forward(case, x, threads)
    if names:
        check(case, x, contenders, threads)
    contenders["stream"] = streamer(case.stored(x), case.output_bytes)
    return best_times(contenders)


def check(case: Case, x: np.ndarray, contenders: dict[str, Call], threads: int) -> None:
    expected = peers.load("torch").forward(case, x, threads)()
    for who, call in contenders.items():
        # The reference is included for the sake of its memory order.
        check_output(who, case, expected if who == "PyTorch" else call(), expected)


def ratios(seconds: dict[str, float]) -> dict[str, float]:
    ours, figures = seconds["strida"], {}
    if rivals := [seconds[name] for name in RIVALS if name in seconds]:
        figures["vs fastest"] = min(rivals) / ours
    if "compile" in seconds:
        figures["vs compile"] = seconds["compile"] / ours
    return figures | {"x stream": ours / seconds["stream"]}
