"""The forward plus the backward pass of each network layer, as in a training step."""

import numpy as np

import strida as sd
from benchmarks import calls, peers
from benchmarks.cases import Case, selected_cases
from benchmarks.checks import SUM_TOLERANCE, check_close, check_output, checked_note
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.streaming import streamer
from benchmarks.timing import Call, best_times

RATIOS = {"vs PyTorch": min, "x stream": max}
NOTE = (
    "Float32. \"vs PyTorch\" is eager PyTorch's time over strida's, so higher is better. The "
    "streaming loop reads x and dy once and writes y and dx; max pooling also has to find its "
    "maxima again, or remember them."
)


def run(options: Options, report: Report) -> None:
    with_torch = "torch" in options.peers
    note = f"{NOTE} {checked_note('PyTorch' if with_torch else None)}"
    for threads in options.threads:
        sd.set_num_threads(threads)
        table = report.table(with_threads("Forward plus backward", threads), note, RATIOS)
        for case in selected_cases(options):
            seconds = measure(case, with_torch, threads)
            table.add(case.name, milliseconds(seconds) | ratios(seconds), [case.order])
        table.print_summary()


def measure(case: Case, with_torch: bool, threads: int) -> dict[str, float]:
    x, dy = case.make_input(), case.make_output_gradient()
    contenders = {"strida": calls.forward_and_backward(case.layer, x, dy)}
    if with_torch:
        contenders["PyTorch"] = peers.load("torch").forward_and_backward(case, x, dy, threads)
        check(case, contenders["strida"], contenders["PyTorch"])
    contenders["stream"] = stream_both_ways(case, x, dy)
    return best_times(contenders)


def check(case: Case, ours: Call, reference: Call) -> None:
    (y, dx), (expected_y, expected_dx) = ours(), reference()
    check_output("strida", case, y, expected_y)
    check_close(f"{case.name}: strida's dx", dx, expected_dx, SUM_TOLERANCE)


def stream_both_ways(case: Case, x: np.ndarray, dy: np.ndarray) -> Call:
    there, back = streamer(case.stored(x), dy.nbytes), streamer(case.stored(dy), x.nbytes)
    return lambda: (there(), back())


def ratios(seconds: dict[str, float]) -> dict[str, float]:
    ours = seconds["strida"]
    figures = {"vs PyTorch": seconds["PyTorch"] / ours} if "PyTorch" in seconds else {}
    return figures | {"x stream": ours / seconds["stream"]}
