"""The time of a PyTorch model's first training step, and the memory of its first few."""

import json
import sys
import time

import torch

from benchmarks.probes import memory_bytes
from benchmarks.torch_tasks import TASKS, Trainer

STEPS = 6


def main(name: str, backend: str, order: str, threads: str) -> None:
    torch.set_num_threads(int(threads))
    task = TASKS[name]
    trainer = Trainer(task, None if backend == "eager" else backend, task.formats[int(order)])
    start = time.perf_counter()
    trainer.step()
    first = time.perf_counter() - start
    for _ in range(STEPS - 1):
        trainer.step()
    print(json.dumps({"first": first, "peak": memory_bytes("VmHWM")}))


if __name__ == "__main__":
    main(*sys.argv[1:])
