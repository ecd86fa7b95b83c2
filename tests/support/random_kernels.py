"""Random loops, gathers and products, each made from one number and checked on a device."""

import math
import random

import numpy as np

import strida as sd
from strida.ops.attributes import GatherKey, ScatterKey
from strida.tensor.dispatch import emit
from tests.support.graphs import (
    assert_compiles_right,
    assert_same,
    run_compiled,
    run_eagerly,
    scattered,
)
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
        picked = emit("gather", [x, *indices], GatherKey(key))
        added = emit("scatter_add", [picked, *indices], ScatterKey(shape, key))
        # Reversed, so that repeated indices have different values.
        return picked, added, emit("scatter", [x, sd.flip(picked), *indices], GatherKey(key))

    arrays = [scattered(rng, x) for x in (random_values(rng, shape, dtype), *indices)]
    assert_compiles_right(there_and_back, *arrays, message=str(number), device=device)


STACKS = [((), ())] * 4 + [((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (3,))]
PRODUCTS = [
    lambda a, b, bias: a @ b,
    lambda a, b, bias: sd.maximum(a @ b + bias, 0),
    lambda a, b, bias: [product := a @ b, product > bias],
]


def check_random_product(number, device):
    rng, generator = random.Random(number), np.random.default_rng(number)
    rows, shared, columns = (rng.choice([1, 2, 5, 16, 17, 40, 64, 97, 300, 530]) for _ in range(3))
    left, right = rng.choice(STACKS)
    dtype = named_type(
        rng.choice(["float32"] * 5 + ["float64", "float16", "bfloat16", "int32", "int8"])
    )
    bias = rng.choice([(), (columns,), (rows, 1), (rows, columns)])
    shapes = (*left, rows, shared), (*right, shared, columns), bias
    # Small whole numbers, so that every order of summation gives the same result.
    arrays = [
        scattered(rng, np.asarray(generator.integers(-2, 3, s)).astype(dtype)) for s in shapes
    ]
    f = rng.choice(PRODUCTS)
    assert_same(run_compiled(f, *arrays, device=device), run_eagerly(f, *arrays), str(number), 0)
