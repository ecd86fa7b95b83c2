"""Times calls that return before their kernels have finished."""

import importlib
import time
from collections.abc import Callable
from typing import Any

from benchmarks.timing import CONTENDER_SECONDS, MIN_ROUNDS, ROUNDS, TURN_SECONDS, Call

MOST_CALLS = 50  # In one turn.

# The seconds that each of so many calls takes.
Timer = Callable[[Call, int], float]


def timer_for(device: Any) -> Timer:
    return _with_events(device) if device.name.startswith("cuda") else _with_clock(device)


def _with_events(device: Any) -> Timer:
    """CuPy and PyTorch both start on the default stream."""
    cuda = importlib.import_module("cupy").cuda
    cuda.Device(device.number).use()

    def timer(call: Call, count: int) -> float:
        start, stop = cuda.Event(), cuda.Event()
        start.record()
        for _ in range(count):
            call()
        stop.record()
        stop.synchronize()
        return cuda.get_elapsed_time(start, stop) / 1e3 / count

    return timer


def _with_clock(device: Any) -> Timer:
    def timer(call: Call, count: int) -> float:
        device.wait()
        start = time.perf_counter()
        for _ in range(count):
            call()
        device.wait()
        return (time.perf_counter() - start) / count

    return timer


def best_times(calls: dict[str, Call], timer: Timer) -> dict[str, float]:
    """The contenders take turns, and each one's best counts. All have been called before."""
    turns = {name: [timer(call, 1)] for name, call in calls.items()}
    for _ in range(ROUNDS):
        for name, seconds in turns.items():
            if len(seconds) < MIN_ROUNDS or sum(seconds) < CONTENDER_SECONDS:
                count = min(max(round(TURN_SECONDS / min(seconds)), 1), MOST_CALLS)
                seconds.append(timer(calls[name], count))
    return {name: min(seconds) for name, seconds in turns.items()}
