import random

import numpy as np
import pytest

import strida as sd
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_compiles_right, scattered
from tests.support.kernels import TARGETS


def gated(x, y, scale):
    gate = sd.nn.sigmoid(x * scale)
    return gate * sd.exp(sd.tanh(y)), y > 0, sd.where(sd.arange(x.shape[1]) > 2, gate, 1)


def check_interleaved_map(number, device):
    rng, generator = random.Random(number), np.random.default_rng(number)
    shape = (rng.choice([1, 3]), rng.choice([5, 31, 32, 33, 64, 141]))
    dtype = rng.choice(["float32", "float32", "float64", "float16"])
    shapes = shape, shape, rng.choice([(), (shape[0], 1), shape[1:]])
    arrays = [scattered(rng, np.asarray(generator.normal(size=s), dtype)) for s in shapes]
    assert_compiles_right(gated, *arrays, message=str(number), device=device)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_maps_with_several_elementary_functions(target):
    for number in draws(8, 100 * TARGETS.index(target)):
        check_interleaved_map(number, GuardedDevice(target))


@pytest.mark.slow
def test_maps_with_several_elementary_functions_as_neon(tmp_path):
    for number in range(1000, 1003):
        check_interleaved_map(number, GuardedDevice(NEON, tmp_path))
