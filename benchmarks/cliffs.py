"""Pooling problems that are drawn at random, to find the slow corners that named layers miss."""

import math
import random
from typing import NamedTuple

import numpy as np

import strida as sd
from benchmarks import peers
from benchmarks.checks import check_close
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.timing import best_times

PROBLEMS, FEWEST_ELEMENTS, MOST_TAPS = 200, 10**6, 6 * 10**7
TOLERANCES = {"float32": 1e-3, "float64": 1e-9}
NOTE = (
    'Forward plus backward, with both on the same memory. "vs PyTorch" is eager PyTorch\'s time '
    "over strida's. Results are checked against PyTorch's."
)


class Problem(NamedTuple):
    op: str  # The name of strida's function, without "_pool".
    shape: tuple[int, ...]
    dtype: str
    order: str
    size: tuple[int, ...]  # The window, or the size of an adaptive result.
    options: dict[str, object]

    @property
    def name(self) -> str:
        shape, size = ("x".join(map(str, each)) for each in (self.shape, self.size))
        options = (f"{k[0]}={'x'.join(map(str, np.ravel(v)))}" for k, v in self.options.items())
        return " ".join([self.op, shape, size, *options, self.dtype, self.order])


def drawn(number: int) -> Problem:
    rng = random.Random(number)
    rank, op = (
        rng.choice([1, 2, 2, 2, 3]),
        rng.choice(["max", "max", "avg", "avg", "lp", "adaptive_max", "adaptive_avg"]),
    )
    longest = {1: 20000, 2: 700, 3: 70}[rank]
    sides = [round(math.exp(rng.uniform(math.log(6), math.log(longest)))) for _ in range(rank)]
    channels = round(
        math.exp(rng.uniform(0, math.log(min(512, 4 * FEWEST_ELEMENTS / math.prod(sides)))))
    )
    shape = (math.ceil(FEWEST_ELEMENTS / (channels * math.prod(sides))), channels, *sides)
    order = "channels-last" if rank > 1 and rng.random() < 0.5 else "channels-first"
    dtype = rng.choice(["float32", "float32", "float32", "float64"])
    if op.startswith("adaptive"):
        return Problem(op, shape, dtype, order, tuple(rng.randint(1, min(n, 9)) for n in sides), {})
    while True:
        window = tuple(min(rng.choice([1, 2, 2, 3, 3, 3, 4, 5, 7, 9, 16, 25]), n) for n in sides)
        stride = tuple(rng.choice([1, 2, n, n]) for n in window)
        if math.prod(window) > 1 and math.prod(shape + window) // math.prod(stride) <= MOST_TAPS:
            break
    options: dict[str, object] = {"stride": stride}
    if op == "lp":  # PyTorch's has no padding, and scales a window that is cut short.
        return Problem(
            op, shape, dtype, order, window, options | {"p": rng.choice([1, 2, 2, 3, 1.5])}
        )
    options["padding"] = tuple(rng.choice([0, n // 2]) for n in window)
    return Problem(op, shape, dtype, order, window, options)


def measure(problem: Problem) -> dict[str, float]:
    import torch

    op, shape, dtype, order, size, options = problem
    axes = [0, *range(2, len(shape)), 1] if order == "channels-last" else range(len(shape))

    def in_order(shape: tuple[int, ...]) -> np.ndarray:
        stored = np.random.default_rng(0).random([shape[n] for n in axes], dtype) + 0.1
        return stored.transpose(np.argsort(axes))

    forward, backward = getattr(sd, f"{op}_pool"), getattr(sd, f"{op}_pool_grad")
    peer = getattr(torch.nn.functional, f"{op}_pool{len(size)}d")
    arguments = (options["p"], size) if op == "lp" else (size,)
    theirs = {k: v for k, v in options.items() if k != "p"}
    theirs |= {"count_include_pad": False} if op == "avg" else {}
    if op == "lp" and len(size) == 1:
        arguments = (options["p"], size[0])
    x = in_order(shape)
    dy = in_order(forward(x, size, **options).shape)
    leaf, seed = torch.from_numpy(x).requires_grad_(), torch.from_numpy(dy)

    def ours():
        return forward(x, size, **options), backward(x, dy, size, **options)

    def eager():
        y = peer(leaf, *arguments, **theirs)
        return y.detach(), torch.autograd.grad(y, leaf, seed)[0]

    for own, other in zip(ours(), eager(), strict=True):
        check_close(problem.name, own, other.numpy(), TOLERANCES[dtype])
    seconds = best_times({"strida": ours, "PyTorch": eager})
    return milliseconds(seconds) | {"vs PyTorch": seconds["PyTorch"] / seconds["strida"]}


def run(options: Options, report: Report) -> None:
    import torch

    peers.load("torch")
    for threads in options.threads:
        sd.set_num_threads(threads)
        torch.set_num_threads(threads)
        table = report.table(with_threads("Random problems", threads), NOTE, {"vs PyTorch": min})
        for problem in map(drawn, range(PROBLEMS)):
            if options.selects(problem.name):
                table.add(problem.name, measure(problem), [problem.order])
        table.print_summary()
