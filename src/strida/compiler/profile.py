"""What each step of a program moves and computes, and how long that takes."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass

from strida.compiler.executable import Executable
from strida.compiler.lowering.steps import Problem
from strida.compiler.printing import label
from strida.core.dtypes import Array
from strida.core.spec import Strided
from strida.kernel.lib import evaluation
from strida.ops.computation import Fused
from strida.ops.convolution import CONVOLUTIONS
from strida.ops.pooling.attributes import Pooling

PRODUCTS = ("attention", "linear", "matmul", *CONVOLUTIONS)
FEWEST_RUNS, MOST_RUNS, SECONDS = 3, 50, 0.2
# A rough core, for estimates of steps that were not timed.
BYTES_PER_MS, OPERATIONS_PER_MS, PRODUCT_OPERATIONS_PER_MS = 25e6, 30e6, 80e6
LAUNCH_MS, HOST_STEP_MS, HOST_SLOWDOWN = 2e-4, 2e-2, 10


@dataclass(frozen=True)
class StepProfile:
    name: str
    shape: tuple[int, ...]  # Of its first result.
    ms: float
    share: float  # Of the total time.
    gb_per_s: float
    gflop_per_s: float | None  # For products and convolutions, which count as if they were direct.
    is_host: bool  # Whether it runs in Python and NumPy, not as a kernel.


@dataclass(frozen=True, repr=False)
class Profile:
    steps: tuple[StepProfile, ...]

    @property
    def total_ms(self) -> float:
        return sum(step.ms for step in self.steps)

    def __repr__(self) -> str:
        rows = [("Step", "Result", "ms", "Share", "Rate"), *map(_row, self.steps)]
        rows.append(("Total", "", f"{self.total_ms:.4f}", "", ""))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        layout = "{:<%d}  {:<%d}  {:>%d}  {:>%d}  {:>%d}" % tuple(widths)  # noqa: UP031
        return "\n".join(layout.format(*row).rstrip() for row in rows)


def _row(step: StepProfile) -> tuple[str, ...]:
    rate = f"{step.gflop_per_s:.1f} GFLOP/s" if step.gflop_per_s else f"{step.gb_per_s:.1f} GB/s"
    name = f"{step.name} (host)" if step.is_host else step.name
    return name, str(step.shape), f"{step.ms:.4f}", f"{step.share:.0%}", rate


def measure(executable: Executable, inputs: Sequence[Array]) -> Profile:
    """Each step's median over several whole runs, so that it meets the cache as it really would."""
    segments = [executable.segment_for(step) for step in executable.steps]
    arrays, deadline = executable.arrays_for(inputs), time.perf_counter() + SECONDS
    runs: list[list[float]] = []
    while len(runs) < FEWEST_RUNS or (len(runs) < MOST_RUNS and time.perf_counter() < deadline):
        runs.append([])
        for segment in segments:
            start = time.perf_counter()
            segment(arrays)
            executable.device.wait()
            runs[-1].append((time.perf_counter() - start) * 1e3)
    times = [statistics.median(column) for column in zip(*runs, strict=True)]
    total = sum(times)
    return Profile(
        tuple(
            _profile(step.problem, step.launches is None, ms, total)
            for step, ms in zip(executable.steps, times, strict=True)
        )
    )


def _profile(problem: Problem, is_host: bool, ms: float, total: float) -> StepProfile:
    name, shape = label(problem.op, problem.attributes), problem.outputs[0].shape
    gflops = _operations(problem) / ms / 1e6 if problem.op in PRODUCTS else None
    return StepProfile(name, shape, ms, ms / total, _bytes(problem) / ms / 1e6, gflops, is_host)


def estimate_ms(executable: Executable) -> float:
    total, measured = 0.0, executable.tuner.measured_ms
    for problem, _, launches in executable.steps:
        rate = PRODUCT_OPERATIONS_PER_MS if problem.op in PRODUCTS else OPERATIONS_PER_MS
        alone = max(_bytes(problem) / BYTES_PER_MS, _operations(problem) / rate)
        if launches is None:
            total += HOST_STEP_MS + HOST_SLOWDOWN * alone
        else:
            speed = executable.device.speed(launches[0].chunks)
            total += measured.get(problem) or LAUNCH_MS + alone / speed
    return total


def _stored_bytes(strided: Strided) -> int:
    sizes = [size for size, stride in zip(strided.shape, strided.strides, strict=True) if stride]
    return math.prod(sizes) * strided.dtype.itemsize


def _bytes(problem: Problem) -> int:
    if problem.op == "gather":  # It reads only what it picks.
        return 2 * _stored_bytes(problem.outputs[0])
    return sum(map(_stored_bytes, problem.inputs + problem.outputs))


def _operations(problem: Problem) -> int:
    op, inputs, outputs, attributes = problem
    attributes = attributes.attributes if isinstance(attributes, Fused) else attributes
    if op == "loop_fusion":
        return math.prod(attributes.shape) * evaluation.cost(attributes.computation)
    if op in CONVOLUTIONS:
        y, w = (outputs[0], inputs[1]) if op == "conv" else (inputs[1], outputs[0])
        return 2 * y.spec.size * math.prod(w.shape[1:])
    if op == "attention":
        (depth, keys), (*rows, width) = inputs[1].shape[-2:], outputs[0].shape
        return 2 * math.prod(rows) * keys * (depth + width)
    if op in PRODUCTS:
        return 2 * outputs[0].spec.size * inputs[0].shape[-1]
    if isinstance(attributes, Pooling):
        geometry = attributes.geometry((outputs if op.endswith("_grad") else inputs)[0].shape)
        return math.prod(geometry.output_shape) * geometry.volume
    return 0
