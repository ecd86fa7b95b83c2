"""Compiled array code beside NumPy and `jax.jit`, and the costs of compiling and planning."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import strida as sd
from benchmarks import probes
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads

NOTE = (
    "Float32, the same source for all three. The ratios are a peer's time over strida's, so higher "
    "is better. NumPy uses one thread; JAX gets as many cores as strida has threads. Results are "
    "checked against NumPy's."
)
PLANNING_NOTE = (
    "Milliseconds from a call with a new shape to its result, on small data: tracing, passes, "
    "planning and one run. Medians of nine shapes, after a first that compiles the kernels."
)


def run(options: Options, report: Report) -> None:
    for threads in options.threads:
        title = with_threads("Compiled array code", threads)
        table = report.table(title, NOTE, {"vs NumPy": min, "vs JAX": min})
        # JAX has no setting for its threads, so each count gets a process with that many cores.
        cases = probes.run("array_code", [threads, "jax" in options.peers, options.only])
        for name, seconds in cases.items():
            peers = (peer for peer in seconds if peer != "strida")
            ratios = {f"vs {peer}": seconds[peer] / seconds["strida"] for peer in peers}
            table.add(name, milliseconds(seconds) | ratios)
        table.print_summary()
    report_planning(options, report)


def layers(count: int, padding: int) -> Callable[[Any], Any]:
    """Twenty nodes for each layer: a product, a softmax, a layer norm and pooling.

    Without padding the length shrinks, so that no two layers have the same shapes.
    """
    weights = np.random.default_rng(0).normal(size=(count, 32, 32)).astype(np.float32)

    def model(x: Any) -> Any:
        for w in weights:
            h = sd.maximum(x @ w + w[0], 0)
            powers = sd.exp(h - sd.max(h, axis=-1, keepdims=True))
            h = powers / sd.sum(powers, axis=-1, keepdims=True) + x
            h = h - sd.mean(h, axis=-1, keepdims=True)
            h = h / sd.sqrt(sd.mean(h * h, axis=-1, keepdims=True) + 1e-5) * w[1] + w[2]
            x = sd.tanh(sd.max_pool(h, 3, stride=1, padding=padding, layout="NLC"))
        return x

    return model


def first_call_ms(f: Callable[[Any], Any], batch: int, length: int) -> float:
    x = np.ones((batch, length, 32), np.float32)
    start = time.perf_counter()
    f(x)
    return (time.perf_counter() - start) * 1e3


def report_planning(options: Options, report: Report) -> None:
    table = report.table("Tracing and planning", PLANNING_NOTE)
    for nodes, padding in [(300, 1), (300, 0), (1000, 1), (10_000, 1)]:
        if options.selects(name := f"planning {nodes} nodes" + ", no layers alike" * (not padding)):
            model = layers(nodes // 20, padding)
            first_call_ms(jitted := sd.jit(model), 2, 40)
            times = [first_call_ms(jitted, 1 + n % 3, 41 + n) for n in range(9)]
            table.add(name, {"ms": statistics.median(times)})
