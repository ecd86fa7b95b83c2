"""Ten times the data should take ten times the time, and no more scratch memory."""

import math
from dataclasses import replace

import numpy as np

import strida as sd
from benchmarks import calls, peers, probes
from benchmarks.cases import DENSENET_TRANSITION, LAYERS, ORDERS, RESNET_STEM, Case
from benchmarks.checks import SUM_TOLERANCE, check_close, checked_note
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.timing import Call, best_times

FACTOR = 10

# Far beyond the last-level cache, or the smaller batch would have an advantage.
SMALL_BYTES = 192 * 2**20

NOTE = (
    f"A batch of about {SMALL_BYTES // 2**20} MiB and one {FACTOR} times larger. Backward is the "
    "gradient alone. Scratch is a new process's peak resident memory beyond its inputs and its "
    "result, and is measured only on Linux."
)


def run(options: Options, report: Report) -> None:
    with_torch = "torch" in options.peers
    note = f"{NOTE} {checked_note('PyTorch' if with_torch else None)}"
    for threads in options.threads:
        sd.set_num_threads(threads)
        table = report.table(with_threads("Scaling", threads), note, {"time ratio": max})
        for case in small_cases():
            for direction in ("forward", "backward"):
                if options.selects(name := f"{case.name} {direction}"):
                    table.add(name, measure(case, direction, with_torch, threads), [direction])
        table.print_summary()


def small_cases() -> list[Case]:
    return [
        Case(layer, math.ceil(SMALL_BYTES / Case(layer, 1, order).input_bytes), order)
        for layer in (RESNET_STEM, DENSENET_TRANSITION)
        for order in ORDERS
    ]


def measure(small: Case, direction: str, with_torch: bool, threads: int) -> dict[str, float]:
    cases = {"small": small, "large": replace(small, batch=small.batch * FACTOR)}
    seconds = best_times(
        {size: prepare(case, direction, with_torch, threads) for size, case in cases.items()}
    )
    figures = milliseconds(seconds) | {"time ratio": seconds["large"] / seconds["small"]}
    if probes.STATUS.exists():
        for size, case in cases.items():
            figures[f"{size} scratch MiB"] = scratch_bytes(case, direction, threads) / 2**20
    return figures


def prepare(case: Case, direction: str, with_torch: bool, threads: int) -> Call:
    x, dy = case.make_input(), case.make_output_gradient()
    call = calls.one_pass(direction, case.layer, x, dy)
    if with_torch:
        # PyTorch would take far longer than the measurement over the whole batch.
        reference = peers.load("torch").forward_and_backward(case, ends(x), ends(dy), threads)
        y, dx = reference()
        expected = y if direction == "forward" else dx
        what = f"{case.name} {direction}: strida"
        check_close(what, ends(np.asarray(call())), expected, SUM_TOLERANCE)
    return call


def ends(batch: np.ndarray) -> np.ndarray:
    return batch[[0, -1]]


def scratch_bytes(case: Case, direction: str, threads: int) -> float:
    arguments = [LAYERS.index(case.layer), case.batch, case.order, direction]
    return probes.run("scratch", arguments, {"STRIDA_NUM_THREADS": str(threads)})["bytes"]
