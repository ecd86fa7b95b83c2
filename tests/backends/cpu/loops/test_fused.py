"""Fused loops over random shapes, strides and axes, on guarded memory."""

import math
import random

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.loops import across, along, fused
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_compiles_right, run_compiled, scattered
from tests.support.kernels import TARGETS
from tests.support.problems import named_type, random_values


def softmax(x, y, axes):
    powers = sd.exp(x - sd.max(x, axis=axes, keepdims=True))
    return powers / sd.sum(powers, axis=axes, keepdims=True)


def normalised(x, y, axes):
    mean = sd.mean(x, axis=axes, keepdims=True)
    return (x - mean) / sd.sqrt(sd.var(x, axis=axes, keepdims=True) + 1) * y, mean


FOR_ANY_TYPE = [
    lambda x, y, axes: x * y + x,
    lambda x, y, axes: (sd.where(x > y, x, y), x == y),
    lambda x, y, axes: sd.sum(x, axis=axes),
    lambda x, y, axes: (sd.max(x, axis=axes), sd.min(sd.minimum(x, y), axis=axes), x + y),
    lambda x, y, axes: (sd.argmax(x, axis=axes), sd.argmin(x, axis=axes)),
    lambda x, y, axes: (sd.any(x > y, axis=axes), sd.count_nonzero(x, axis=axes)),
    lambda x, y, axes: x == sd.max(x, axis=axes, keepdims=True),
]
FOR_FLOATS = [softmax, normalised, lambda x, y, axes: sd.mean(sd.tanh(x) * y, axis=axes) + 1]


def check_random_loop(number, device):
    rng = random.Random(number)
    shape = (10**6,)
    while math.prod(shape) > 300_000:
        sizes = [1, 2, 3, 7, 16, 33, 64, 130, 1100, 70_000]
        shape = tuple(rng.choice(sizes) for _ in range(rng.randint(1, 4)))
    axes = tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))
    other = tuple(rng.choice([size, size, 1]) for size in shape)[rng.choice([0, 0, 1, 4]) :]
    f = rng.choice(FOR_ANY_TYPE + FOR_FLOATS)
    names = ["float32", "float32", "float64"]
    if f in FOR_ANY_TYPE:
        names += ["float16", "bfloat16", "bool", "uint8", "int16", "int32", "uint64"]
    dtype = named_type(rng.choice(names))
    x, y = (scattered(rng, random_values(rng, each, dtype)) for each in (shape, other))
    message = f"{number}: {dtype} {shape} {x.strides} {other} {y.strides} {axes}"
    # NumPy's own sums down a long axis are the less accurate ones.
    slack = 50 if dtype == np.float32 else 10 if dtype == np.float64 else 1
    assert_compiles_right(
        lambda x, y: f(x, y, axes), x, y, message=message, slack=slack, device=device
    )


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_loops_agree_with_numpy(target, monkeypatch):
    device, first = GuardedDevice(target), TARGETS.index(target) * 1000
    for number in range(first, first + 120):
        if number == first + 60:
            monkeypatch.setattr(fused, "SMALLEST_UNCACHED_BYTES", 1)
        device.choice = number
        check_random_loop(number, device)
    assert {launch.generator for launch in device.launches} == {along.generate, across.generate}


def test_loops_as_neon(tmp_path):
    for number in range(5000, 5020):
        check_random_loop(number, GuardedDevice(NEON, tmp_path))


@pytest.mark.parametrize(("shape", "axis"), [((2**24,), 0), ((3, 2**22), 1), ((2**20, 5), 0)])
def test_long_sums_are_as_accurate_as_numpys(shape, axis):
    for x in (np.full(shape, 0.1, np.float32), np.random.default_rng(0).random(shape, np.float32)):
        exact = x.sum(axis, np.float64)
        (ours,) = run_compiled(lambda x: sd.sum(x, axis=axis), x)
        errors = [np.abs(total / exact - 1).max() for total in (ours, x.sum(axis))]
        assert errors[0] <= max(errors[1], np.finfo(np.float32).eps)


def test_a_sum_has_the_same_bits_for_any_number_of_threads():
    x = np.random.default_rng(0).normal(size=(700, 3000)).astype(np.float32)
    f = sd.jit(lambda x: sd.concat([sd.sum(x)[None], sd.sum(x, axis=0), sd.sum(x, axis=1)]))
    before, results = sd.get_num_threads(), set()
    for threads in (1, 2, 5, before):
        sd.set_num_threads(threads)
        results.add(np.asarray(f(x)).tobytes())
    assert len(results) == 1
