"""Unchanged PyTorch models under `torch.compile(backend="strida")`, beside eager and inductor.

It is a command of its own, `make bench-pytorch`, since `transformers` needs an older `tokenizers`
than the other suites do.
"""

import argparse
import os
import tempfile

import torch

import strida as sd
from benchmarks import probes
from benchmarks.checks import Mismatch, check_close
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.timing import best_times
from benchmarks.torch_tasks import TASKS, Task, Trainer

MIB = 2**20
# A slow contender gets only two turns in a race, too few for its allocator to settle.
RACES = 3
START_NOTE = (
    "Each in a process of its own, with empty caches, and for strida with an empty PATH. The first "
    "step is in seconds. Memory is the peak resident MiB of the whole process over six steps, "
    "compiling included, and eager's is the lesser of its two memory formats."
)
RACE_NOTE = (
    "In float32, with SGD and momentum. Eager has the better of its two memory formats, inductor "
    "has channels-last, and strida the default. Results are checked against eager's."
)
RATIOS = {"vs eager": min, "vs inductor": min}


def start_and_memory(name: str, threads: int) -> dict[str, float]:
    def run(backend: str, order: int, **settings: str) -> dict[str, float]:
        return probes.run("first_step", [name, backend, order, threads], settings)

    eager = min(run("eager", order)["peak"] for order in range(len(TASKS[name].formats)))
    ours, inductor = run("strida", 0, PATH=""), run("inductor", -1)
    return {
        "strida, s": ours["first"],
        "inductor, s": inductor["first"],
        "time / inductor": ours["first"] / inductor["first"],
        "strida, MiB": ours["peak"] / MIB,
        "eager, MiB": eager / MIB,
        "inductor, MiB": inductor["peak"] / MIB,
        "memory / eager": ours["peak"] / eager,
    }


def contenders(task: Task) -> dict[str, Trainer]:
    torch.compiler.reset()
    eager = {f"eager {n}": Trainer(task, None, order) for n, order in enumerate(task.formats)}
    ours = Trainer(task, "strida", task.formats[0])
    return {"strida": ours, "inductor": Trainer(task, "inductor", task.formats[-1]), **eager}


def race(name: str, trainers: dict[str, Trainer], method: str) -> dict[str, float]:
    calls = {title: getattr(trainer, method) for title, trainer in trainers.items()}
    results = []
    for title in ("strida", "eager 0"):
        torch.manual_seed(2)
        results.append(calls[title]().reshape(-1))
    check_close(name, *results, 1e-3 * float(results[1].abs().max()))
    if left := sd.torch.fallbacks().keys() - {"aten.bernoulli.p"}:
        raise Mismatch(f"{name} leaves {sorted(left)} to PyTorch")
    races = [best_times(calls) for _ in range(RACES)]
    seconds = {title: min(each[title] for each in races) for title in calls}
    own, inductor = seconds.pop("strida"), seconds.pop("inductor")
    best = {"strida": own, "eager": min(seconds.values()), "inductor": inductor}
    return milliseconds(best) | {"vs eager": best["eager"] / own, "vs inductor": inductor / own}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pytorch", description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--only", default="", help="run the models whose name contains this")
    options, report, figures = parser.parse_args(), Report(), {}
    torch.set_num_threads(options.threads)
    for name in filter(lambda name: options.only in name, TASKS):
        with tempfile.TemporaryDirectory() as cache:
            # The races find what the probes have compiled.
            os.environ.update(STRIDA_CACHE_DIR=cache, TORCHINDUCTOR_CACHE_DIR=cache)
            start, trainers = start_and_memory(name, options.threads), contenders(TASKS[name])
            inference = race(name, trainers, "infer")
            figures[name] = start, race(name, trainers, "step"), inference
    titles = ("The first step, and memory", "Training steps", "Inference")
    costs = {"time / inductor": max, "memory / eager": max}
    for number, title in enumerate(titles):
        note, ratios = (RACE_NOTE, RATIOS) if number else (START_NOTE, costs)
        table = report.table(with_threads(title, options.threads), note, ratios)
        for name, rows in figures.items():
            table.add(name, rows[number])
        table.print_summary()


if __name__ == "__main__":
    main()
