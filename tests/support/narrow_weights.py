"""Matrices of quantised blocks, in guarded memory, and random products with them."""

import random

import numpy as np

import strida as sd
from strida.ops.quantised import Blocks
from strida.tensor.dispatch import emit
from tests.support.graphs import assert_same, run_compiled, scattered
from tests.support.guarded import guarded

ROWS = [(1,), (1, 1), (2,), (2, 1), (3,), (2, 7), (50,), (151,)]
COLUMNS = [8, 17, 24, 64, 83, 200]
DEPTHS = [1, 5, 32, 67, 128, 900]


def packed(levels, bits, axis):
    """Bit by bit, so as to share nothing with the kernel."""
    last = np.moveaxis(levels, axis, -1).astype(np.uint8)
    each = np.unpackbits(last[..., None], axis=-1, count=bits, bitorder="little")
    return np.moveaxis(np.packbits(each.reshape(len(last), -1), -1, bitorder="little"), -1, axis)


def random_blocks(rng, depth, blocks):
    """The weights, which have few digits, and the three operands that stand for them."""
    values, (bits, size, axis, is_signed, _) = np.random.default_rng(rng.getrandbits(32)), blocks
    low, shape = -(2 ** (bits - 1)) * is_signed, (-(-depth // size), rng.choice(COLUMNS))
    levels, zeros = (values.integers(low, low + 2**bits, s) for s in ((depth, shape[1]), shape))
    byte = np.int8 if is_signed else np.uint8
    zeros = scattered(rng, zeros.astype(byte) if rng.random() < 0.7 else np.float32(zeros + 0.5))
    scales = scattered(rng, np.float32(values.choice([-1, 0.5, 2], shape)))
    content = packed(levels, bits, axis).view(byte if bits == 8 else np.uint8)
    rows, columns = content.shape
    strides = rng.choice([(columns, 1), (1, rows), (1, rows + 3), (-2 * columns, 2)])
    w, _ = guarded(content.shape, content.dtype, strides, at_end=True)
    w[...], by_row = content, np.arange(depth) // size
    return (levels - zeros[by_row]) * scales[by_row], [w, scales, zeros]


def check_exact(f, a, weights, others, device, message):
    """All its numbers have few digits, so that every order of summation gives the same result."""
    bias = np.arange(weights.shape[1], dtype=np.float32)
    expected = np.maximum(a.astype(np.float64) @ weights + bias, 0).astype(np.float32)
    results = run_compiled(
        lambda a, *given: sd.maximum(f(a, *given) + bias, 0), a, *others, device=device
    )
    assert_same(results, [expected], message, slack=0)


def check_blocks(number, device):
    rng, values = random.Random(number), np.random.default_rng(number)
    depth, bits = rng.choice(DEPTHS), rng.choice([2, 4, 4, 8])
    blocks = Blocks(
        bits, rng.choice([16, 32, 48, 128, depth]), rng.randrange(2), rng.random() < 0.4
    )
    weights, operands = random_blocks(rng, depth, blocks)
    a = scattered(rng, np.float32(values.integers(-2, 3, (*rng.choice(ROWS), depth))))

    def f(a, *given):
        return emit("matmul_dequantized", [a, *(given or operands)], blocks)

    given = rng.choice([[], operands])
    check_exact(f, a, weights, given, device, f"{number}: {a.shape} {weights.shape} {blocks}")


def check_halves(number, device):
    rng, values = random.Random(number), np.random.default_rng(number)
    depth, columns = rng.choice(DEPTHS[:-1]), rng.choice(COLUMNS)
    depth, dtype = depth * rng.choice([1, 4]), rng.choice([sd.float16, sd.bfloat16])
    w = scattered(rng, (values.integers(-99, 99, (depth, columns)) / 4).astype(dtype))
    a = scattered(rng, np.float32(values.integers(-2, 3, (*rng.choice(ROWS), depth))))
    check_exact(lambda a: a @ w, a, w.astype(np.float64), [], device, f"{number}: {dtype}")
