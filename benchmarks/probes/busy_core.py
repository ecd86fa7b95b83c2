"""Time one thread and two on a pair of cores, while another process holds one of them."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import strida as sd
from benchmarks import calls
from benchmarks.cases import RESNET_STEM, Case
from benchmarks.probes import usable_cores
from benchmarks.timing import ROUNDS, Call, take_turn, total_time, wait_until_idle

# Many of the scheduler's time slices, since the harm is a worker that waits for one.
TURN_SECONDS = 0.2

# Ends with its parent, however the parent ends.
SPIN = "import os\nprint(flush=True)\nwhile os.getppid() == {parent}: sum(range(100_000))"


@contextmanager
def held(core: int) -> Iterator[None]:
    command = [sys.executable, "-c", SPIN.format(parent=os.getpid())]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as spinner:
        try:
            os.sched_setaffinity(spinner.pid, {core})
            spinner.stdout.readline()
            yield
        finally:
            spinner.kill()


def totals(call: Call, count: int) -> dict[int, float]:
    """Totals rather than medians, which would hide the occasional long stall."""
    seconds = {1: 0.0, 2: 0.0}
    for _ in range(ROUNDS):
        for threads in seconds:
            sd.set_num_threads(threads)
            call()
            wait_until_idle()
            seconds[threads] += total_time(call, count)
    return seconds


def main(batch: str) -> None:
    cores = usable_cores()[:2]
    os.sched_setaffinity(0, cores)  # before strida starts its workers, which inherit this
    case = Case(RESNET_STEM, int(batch), "channels-first")
    call = calls.forward(case.layer, case.make_input())
    sd.set_num_threads(1)
    call()
    count = max(1, round(TURN_SECONDS / take_turn(call)))
    with held(cores[1]):
        seconds = totals(call, count)
    figures = {
        "calls": count * ROUNDS,
        "1 thread ms": seconds[1] * 1e3,
        "2 threads ms": seconds[2] * 1e3,
        "2 over 1": seconds[2] / seconds[1],
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
