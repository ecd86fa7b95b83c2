"""The network layers on a GPU, beside PyTorch and a copy of as many bytes."""

import importlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import strida as sd
from benchmarks import calls, peers
from benchmarks.cases import Case, selected_cases
from benchmarks.checks import SUM_TOLERANCE, check_close
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds
from benchmarks.timing import ROUNDS, Call

CALLS_PER_SAMPLE = 10
SAMPLES = 3
RATIOS = {"vs PyTorch": min, "of copy": min}
NOTE = (
    'Float32, with the data on the device. "vs PyTorch" is PyTorch\'s time over strida\'s, and "of '
    "copy\" the time of a device-to-device copy that moves as many bytes, over strida's. Higher is "
    "better. CUDA is timed with events, and OpenCL by the clock. Results are checked against the "
    "CPU's."
)

Timer = Callable[[Call], float]


def run(options: Options, report: Report) -> None:
    device = sd.device(options.device)
    is_cuda = device.name.startswith("cuda")
    torch = load_torch() if is_cuda and "torch" in options.peers else None
    timer = timer_with_events(device) if is_cuda else timer_with_clock(device)
    for title, is_training in (("Forward", False), ("Forward plus backward", True)):
        table = report.table(f"{title}, {device.description}", NOTE, RATIOS)
        for case in selected_cases(options):
            seconds = best_times(contenders(case, device, torch, is_training), timer)
            ratios = {"of copy": seconds["copy"] / seconds["strida"]}
            ratios |= {"vs PyTorch": seconds["PyTorch"] / seconds["strida"]} if torch else {}
            table.add(case.name, milliseconds(seconds) | ratios, case.groups)
        table.print_summary()


def load_torch() -> Any:
    torch = peers.load("torch")
    if not importlib.import_module("torch").cuda.is_available():
        raise peers.MissingPeer(
            "this PyTorch has no CUDA; install a CUDA build or set --peers none"
        )
    return torch


def contenders(case: Case, device: Any, torch: Any, is_training: bool) -> dict[str, Call]:
    x, dy = case.make_input(), case.make_output_gradient()

    def ours(x: Any, dy: Any) -> Call:
        pool = calls.forward(case.layer, x)
        return calls.forward_and_backward(case.layer, x, dy) if is_training else lambda: (pool(),)

    found = {"strida": ours(sd.asarray(x, device=device), sd.asarray(dy, device=device))}
    for result, expected in zip(found["strida"](), ours(x, dy)(), strict=True):
        check_close(case.name, result.to_device("cpu"), expected, SUM_TOLERANCE)
    if torch:
        call = torch.forward_and_backward if is_training else torch.forward
        found["PyTorch"] = call(case, *[x, dy][: 1 + is_training], 1, device.name)
    # A copy reads and writes, so half of the bytes are enough.
    return found | {"copy": copier(device, (x.nbytes + dy.nbytes) * (1 + is_training) // 2)}


def copier(device: Any, nbytes: int) -> Call:
    """The driver's own copy."""
    source, destination = device.allocate(nbytes), device.allocate(nbytes)
    device.upload(source, 0, np.ones(nbytes, np.uint8))
    if device.name.startswith("cuda"):
        return lambda: destination.data.copy_from_device_async(source.data, nbytes)
    cl = importlib.import_module("pyopencl")
    return lambda: cl.enqueue_copy(device.queue, destination, source, byte_count=nbytes)


def timer_with_events(device: Any) -> Timer:
    """CuPy and PyTorch both start on the default stream."""
    cuda = importlib.import_module("cupy").cuda
    cuda.Device(device.number).use()

    def timer(call: Call) -> float:
        start, stop = cuda.Event(), cuda.Event()
        start.record()
        for _ in range(CALLS_PER_SAMPLE):
            call()
        stop.record()
        stop.synchronize()
        return cuda.get_elapsed_time(start, stop) / 1e3 / CALLS_PER_SAMPLE

    return timer


def timer_with_clock(device: Any) -> Timer:
    def timer(call: Call) -> float:
        device.wait()
        start = time.perf_counter()
        for _ in range(CALLS_PER_SAMPLE):
            call()
        device.wait()
        return (time.perf_counter() - start) / CALLS_PER_SAMPLE

    return timer


def best_times(found: dict[str, Call], timer: Timer) -> dict[str, float]:
    rounds = [
        {
            name: statistics.median(timer(call) for _ in range(SAMPLES))
            for name, call in found.items()
        }
        for _ in range(ROUNDS)
    ]
    return {name: min(each[name] for each in rounds) for name in found}
