import random

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.gemm import gemv
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_same, run_compiled, run_eagerly, scattered
from tests.support.kernels import TARGETS
from tests.support.random_kernels import PRODUCTS

RNG = np.random.default_rng(0)
W = RNG.normal(size=(1500, 700)).astype("f4")


def check_random_gemv(number, device):
    rng, generator = random.Random(number), np.random.default_rng(number)
    depth, columns = rng.choice([1, 3, 16, 67, 1030]), rng.choice([8, 17, 64, 83, 300, 530])
    rows = rng.choice([(), (1,), (1, 1), (2,), (2, 1), (1, 2)])
    dtype = rng.choice(["float32"] * 5 + ["float64", "int32", "int8"])
    shapes = (*rows, depth), (depth, columns), rng.choice([(), (columns,), (*rows, columns)])
    # Small whole numbers, so that every order of summation gives the same result.
    x, w, bias = (
        scattered(rng, np.asarray(generator.integers(-2, 3, s)).astype(dtype)) for s in shapes
    )
    product = rng.choice(PRODUCTS)

    def f(x, bias):
        return product(x, w, bias)

    assert_same(run_compiled(f, x, bias, device=device), run_eagerly(f, x, bias), str(number), 0)


def has_run_gemv(device):
    return any(launch.generator is gemv.generate for launch in device.launches)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_few_rows_agree_with_numpy(target):
    device = GuardedDevice(target)
    for number in draws(15):
        check_random_gemv(number + 100 * TARGETS.index(target), device)
    assert has_run_gemv(device)


@pytest.mark.slow
def test_few_rows_as_neon(tmp_path):
    device = GuardedDevice(NEON, tmp_path)
    for number in range(1000, 1006):
        check_random_gemv(number, device)
    assert has_run_gemv(device)


@pytest.mark.parametrize(
    ("shape", "f"),
    [
        ((1500,), lambda x: x @ W),
        ((1, 700), lambda x: x @ sd.asarray(W).T),
        ((700,), lambda x: sd.matmul(W, x)),
        ((700, 1), lambda x: sd.matmul(W, x)),
    ],
)
def test_a_constant_on_either_side_is_packed(shape, f):
    x, device = RNG.normal(size=shape).astype("f4"), GuardedDevice(TARGETS[0])
    assert_same(run_compiled(f, x, device=device), run_eagerly(f, x))
    assert has_run_gemv(device)


def test_the_bits_do_not_depend_on_the_threads():
    x, results = RNG.normal(size=(1, 1500)).astype("f4"), []
    for threads in (1, 3):
        with sd.device("cpu").using_threads(threads):
            results += run_compiled(lambda x: x @ W, x)
    np.testing.assert_array_equal(*results)
