"""Training steps beside PyTorch, and PyTorch's own networks before and after `accelerate`."""

import copy
import functools

import numpy as np

import strida as sd
from benchmarks import peers, probes
from benchmarks.checks import check_close
from benchmarks.options import Options
from benchmarks.probes.training_memory import SETTLING_STEPS
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.timing import best_times
from benchmarks.trainers import TASKS, TRAINERS

LONG_RUN, MIB = 1000, 2**20
STEP_NOTE = (
    "Forward, backward, and SGD with momentum and weight decay, in float32. The speed-up is over "
    "the better of PyTorch's two memory formats. The first two losses are checked against its."
)
MEMORY_NOTE = (
    f"The peak resident MiB over {SETTLING_STEPS} steps, each in a process of its own: beyond what "
    "the imports take, and in all."
)
ACCELERATE_NOTE = "Forward plus backward in PyTorch. The gradients are checked against its own."


def run(options: Options, report: Report) -> None:
    peers.load("torch")
    tasks = list(filter(options.selects, TASKS))
    for threads in options.threads:
        table = report.table(with_threads("Training steps", threads), STEP_NOTE)
        for name in tasks:
            table.add(name, race(name, threads))
    report_memory(tasks, max(options.threads), report)


def race(name: str, threads: int) -> dict[str, float]:
    task = TASKS[name]
    calls = {
        title: functools.partial(make(task, threads), *task.batch())
        for title, make in TRAINERS.items()
    }
    ours, theirs, _ = (np.float32([call(), call()]) for call in calls.values())
    check_close(name, ours, theirs, 1e-3)
    seconds = best_times(calls)
    own, *others = seconds.values()
    return milliseconds(seconds) | {"speed-up": min(others) / own}


def report_memory(tasks: list[str], threads: int, report: Report) -> None:
    table = report.table("Memory for training", MEMORY_NOTE)
    for name in tasks:
        runs = {
            t: probes.run("training_memory", [t, name, threads, SETTLING_STEPS]) for t in TRAINERS
        }
        figures = {title: (each["peak"] - each["imported"]) / MIB for title, each in runs.items()}
        table.add(
            name, figures | {f"{title} in all": each["peak"] / MIB for title, each in runs.items()}
        )
    table = report.table(f"Memory over {LONG_RUN} steps", "strida's resident MiB.")
    for name in tasks[:1]:
        figures = probes.run("training_memory", ["strida", name, threads, LONG_RUN])
        table.add(
            name, {f"step {SETTLING_STEPS}": figures["settled"] / MIB, "end": figures["end"] / MIB}
        )


def run_accelerated(options: Options, report: Report) -> None:
    torch = peers.load("torch").torch
    from benchmarks.torch_networks import NETWORKS

    formats = {"channels-first": torch.contiguous_format, "channels-last": torch.channels_last}

    def gradient(network, x):
        return torch.autograd.grad(network(x).square().mean(), list(network.parameters()))[0]

    for threads in options.threads:
        torch.set_num_threads(threads)
        table = report.table(with_threads("accelerate", threads), ACCELERATE_NOTE)
        for name in filter(options.selects, NETWORKS):
            for title, order in formats.items():
                torch.manual_seed(0)
                build, shape = NETWORKS[name]
                plain, x = (
                    build().to(memory_format=order),
                    torch.randn(shape).to(memory_format=order),
                )
                both = {"before": plain, "after": sd.torch.accelerate(copy.deepcopy(plain))}
                calls = {key: functools.partial(gradient, each, x) for key, each in both.items()}
                expected = calls["before"]()
                check_close(name, calls["after"](), expected, 1e-3 * float(expected.abs().max()))
                seconds = best_times(calls)
                gain = seconds["before"] / seconds["after"]
                table.add(f"{name}, {title}", milliseconds(seconds) | {"speed-up": gain})
