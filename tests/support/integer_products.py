"""Random products of bytes, against int64 references."""

import random

import numpy as np

import strida as sd
from strida.ops.attributes import NO_ATTRIBUTES
from strida.tensor.dispatch import emit
from tests.support.graphs import assert_same, run_compiled, scattered

STACKS = [((), ())] * 4 + [((3,), ()), ((), (2,)), ((2,), (2,)), ((2, 1), (3,))]


def random_bytes(rng, shape, dtype):
    """Only the extremes, or any, or as in real weights mostly small ones."""
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    extremes, any_value = rng.choice([low, high], shape), rng.integers(low, high + 1, shape)
    small = (low + high + 1) // 2 + rng.integers(-60, 61, shape)
    mixed = np.where(rng.random(shape) < 0.03, extremes, small)
    return np.asarray([extremes, any_value, small, mixed][rng.integers(4)], dtype)


def requantised(sums, other):
    return emit(
        "quantize", [(sums + other).astype(sd.float32) * 2.0**-9, np.int8(-3)], NO_ATTRIBUTES
    )


def check_product(number, device, op, attributes, shapes, zero_shapes, exact):
    """`exact` gets the two operands minus their zero points, in int64."""
    rng, placing = np.random.default_rng(number), random.Random(number)
    types = rng.choice(["int8", "uint8"]), rng.choice(["int8", "int8", "uint8"])
    x, w = (scattered(placing, random_bytes(rng, s, t)) for s, t in zip(shapes, types, strict=True))
    zeros = [random_bytes(rng, (), x.dtype)]
    zeros += [scattered(placing, random_bytes(rng, shape, w.dtype)) for shape in zero_shapes]
    w_zero = zeros[1] if zero_shapes else np.array(0)
    w_zero = w_zero[..., None] if op == "conv_integer" else w_zero
    sums = exact(x.astype(np.int64) - zeros[0], w.astype(np.int64) - w_zero).astype(np.int32)
    other = scattered(placing, rng.integers(-999, 999, sums.shape[rng.integers(2) :], np.int32))
    is_constant, rounds = rng.random(2) < 0.5

    def f(x, given, other, *zeros):
        y = emit(op, [x, w if is_constant else given, *zeros], attributes)
        return requantised(y, other) if rounds else y

    levels = np.rint((sums + other).astype(np.float32) * 2.0**-9) - 3
    expected = np.clip(levels, -128, 127).astype(np.int8) if rounds else sums
    results = run_compiled(f, x, w, other, *zeros, device=device)
    assert_same(results, [expected], f"{number}: {types} {shapes} {zero_shapes} {attributes}")


def check_matmul(number, device):
    rng = random.Random(number)
    m, n = rng.choice([1, 1, 2, 3, 8, 13, 50, 131]), rng.choice([1, 7, 16, 24, 64, 83, 200])
    k, (left, right) = rng.choice([1, 3, 16, 35, 128, 1101]), rng.choice(STACKS)
    zero_shapes = rng.choice([[], [], [()], [(n,)], [(*right, 1, n)]])
    shapes = (*left, m, k), (*right, k, n)
    check_product(number, device, "matmul_integer", NO_ATTRIBUTES, shapes, zero_shapes, np.matmul)
