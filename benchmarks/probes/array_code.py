"""Time ordinary array code in strida, NumPy and JAX, on a given number of cores."""

import functools
import importlib
import json
import math
import os
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import special

import strida as sd
from benchmarks import probes
from benchmarks.arrays import noise
from benchmarks.checks import check_close
from benchmarks.timing import Call, best_times


def softmax(xp: Any, x: Any) -> Any:
    powers = xp.exp(x - xp.max(x, axis=-1, keepdims=True))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


def layer_norm(xp: Any, x: Any, weight: Any, bias: Any) -> Any:
    centred = x - xp.mean(x, axis=-1, keepdims=True)
    variance = xp.mean(centred * centred, axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + 1e-5) * weight + bias


def gelu(xp: Any, x: Any) -> Any:
    return 0.5 * x * (1 + xp.erf(x * math.sqrt(0.5)))


def gelu_by_tanh(xp: Any, x: Any) -> Any:
    return 0.5 * x * (1 + xp.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def chain(xp: Any, x: Any, y: Any) -> Any:
    gap = xp.abs(x * 1.5 - y)
    return xp.sum(xp.where(gap < 1, 0.5 * gap * gap, gap - 0.5) + y)


def pooling(xp: Any, x: Any, scale: Any) -> Any:
    return xp.tanh(xp.halve(xp.maximum(x * scale + 0.1, 0)) * 0.5)


ROWS = [(128, 384), (1536, 128), (4096, 1000)]
CASES = [
    *[(softmax, [shape]) for shape in ROWS],
    *[(layer_norm, [shape, shape[1:], shape[1:]]) for shape in ROWS],
    *[(f, [shape]) for f in (gelu, gelu_by_tanh) for shape in [(128, 1536), (4096, 1000)]],
    *[(chain, [shape, shape]) for shape in [(128, 1536), (4096, 1000)]],
    *[(pooling, [(batch, 64, 112, 112), (64, 1, 1)]) for batch in (1, 16)],
]


def extended(library: Any, **more: Any) -> Any:
    names = ["abs", "exp", "max", "maximum", "mean", "sqrt", "sum", "tanh", "where"]
    return SimpleNamespace(**{name: getattr(library, name) for name in names}, **more)


def halve_in_numpy(x: np.ndarray) -> np.ndarray:
    """2x2 max pooling, in the quickest way that NumPy has."""
    rows = np.maximum(x[..., ::2, :], x[..., 1::2, :])
    return np.maximum(rows[..., ::2], rows[..., 1::2])


def in_jax(f: Any, inputs: list[np.ndarray]) -> Call:
    jax, window = importlib.import_module("jax"), (1, 1, 2, 2)
    xp = extended(
        jax.numpy,
        erf=jax.lax.erf,
        halve=lambda x: jax.lax.reduce_window(x, -np.inf, jax.lax.max, window, window, "VALID"),
    )
    compiled, arrays = jax.jit(functools.partial(f, xp)), list(map(jax.numpy.asarray, inputs))
    return lambda: compiled(*arrays).block_until_ready()


def measure(name: str, f: Any, inputs: list[np.ndarray], with_jax: bool) -> dict[str, float]:
    ours = extended(sd, erf=sd.erf, halve=lambda x: sd.max_pool(x, 2))
    calls = {
        "strida": functools.partial(sd.jit(functools.partial(f, ours)), *inputs),
        "NumPy": functools.partial(f, extended(np, erf=special.erf, halve=halve_in_numpy), *inputs),
    }
    if with_jax:
        calls["JAX"] = in_jax(f, inputs)
    expected = np.asarray(calls["NumPy"]())
    for who, call in calls.items():
        tolerance = 1e-5 if who == "strida" else 1e-3
        check_close(
            f"{name}: {who}", np.ravel(call()), expected.ravel(), tolerance * abs(expected).max()
        )
    return best_times(calls)


def main(threads: str, with_jax: str, only: str) -> None:
    if cores := probes.usable_cores():
        os.sched_setaffinity(0, cores[: int(threads)])
    sd.set_num_threads(int(threads))
    figures = {}
    for f, shapes in CASES:
        name = f"{f.__name__.replace('_', ' ')} {'x'.join(map(str, shapes[0]))}"
        if only.lower() in name:
            inputs = [noise(shape) for shape in shapes]
            inputs[-1] += len(inputs) > 1  # So that two inputs of one shape differ.
            figures[name] = measure(name, f, inputs, with_jax == "True")
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
