"""The resident memory of a training run, beyond what importing its library takes."""

import importlib
import json
import sys

from benchmarks.probes import memory_bytes
from benchmarks.trainers import TASKS, TRAINERS

SETTLING_STEPS = 10


def main(trainer: str, task: str, threads: str, steps: str) -> None:
    # Each library imports its compiler only when training starts.
    for module in ("strida", "llvmlite.binding") if trainer == "strida" else ("torch._dynamo",):
        importlib.import_module(module)
    figures, batch = {"imported": memory_bytes("VmRSS")}, TASKS[task].batch()
    step = TRAINERS[trainer](TASKS[task], int(threads))
    for number in range(1, int(steps) + 1):
        step(*batch)
        if number == SETTLING_STEPS:
            figures["settled"] = memory_bytes("VmRSS")
    print(json.dumps(figures | {"end": memory_bytes("VmRSS"), "peak": memory_bytes("VmHWM")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
