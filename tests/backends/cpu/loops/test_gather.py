import random

import numpy as np
import pytest

import strida as sd
from strida.array.dispatch import emit
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_compiles_right, scattered
from tests.support.kernels import TARGETS
from tests.support.problems import named_type, random_values


def check_random_gather(number, device):
    rng, generator = random.Random(number), np.random.default_rng(number)
    shape = tuple(rng.choice([1, 3, 20, 45]) for _ in range(rng.randint(1, 3)))
    key = tuple(rng.random() < 0.5 for _ in shape)
    key = key if any(key) else (True,)
    dtype = named_type(rng.choice(["float32", "float64", "float16", "uint8", "int32"]))
    indices = []
    for size in (size for size, is_indexed in zip(shape, key, strict=False) if is_indexed):
        kind = np.dtype(rng.choice(["int64", "int32", "int8", "uint16"]))
        picks = generator.integers(-size * (kind.kind == "i"), size, rng.choice([(), (9,), (4, 1)]))
        indices.append(np.asarray(picks, kind))

    def there_and_back(x, *indices):
        picked = emit("gather", [x, *indices], (key,))
        return picked, emit("scatter_add", [picked, *indices], (shape, key))

    arrays = [scattered(rng, x) for x in (random_values(rng, shape, dtype), *indices)]
    assert_compiles_right(there_and_back, *arrays, message=str(number), device=device)


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_gathers_agree_with_numpy(target):
    for number in range(40):
        check_random_gather(number + 100 * TARGETS.index(target), GuardedDevice(target))


def test_gathers_as_neon(tmp_path):
    for number in range(4):
        check_random_gather(number, GuardedDevice(NEON, tmp_path))


@pytest.mark.parametrize(
    "index", [np.int64(5), np.int64(-6), np.int64(2**62), np.uint64(2**64 - 1)]
)
def test_an_index_out_of_range_is_an_error(index):
    x, indices = np.ones((5, 3)), np.array([0, index], index.dtype)
    for f in (lambda x, i: x[i], sd.grad(lambda x, i: sd.sum(x[i]))):
        with pytest.raises(sd.BoundsError, match=r"index -?\d+ is out of"):
            sd.jit(f)(x, indices)
