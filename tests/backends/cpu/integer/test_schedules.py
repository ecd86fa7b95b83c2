"""Products of bytes against int64 references, with every array beside a protected page."""

import random

import numpy as np
import pytest

from strida.backends.cpu.gemm import chunks
from strida.backends.cpu.integer import depthwise, gemm
from strida.nn.layers import convolution_of
from strida.ops.attributes import NO_ATTRIBUTES
from strida.tensor.dispatch import emit
from tests.support.convolutions import in_torch, random_layer
from tests.support.effort import draws
from tests.support.emulator import NEON, NEON_WITH_SDOT
from tests.support.graphs import GuardedDevice, run_compiled
from tests.support.integer_products import check_matmul, check_product
from tests.support.kernels import DOT_TARGETS, dot_name

KINDS = ("any", "pointwise", "first", "depthwise")
each_target = pytest.mark.parametrize("target", DOT_TARGETS, ids=dot_name)


def check_convolution(number, device):
    rng = np.random.default_rng(number)
    x, w, options = random_layer(rng, KINDS[number % len(KINDS)])
    zero_shapes = random.Random(number).choice([[], [], [()], [(w[0], *[1] * (len(x) - 2))]])

    def exact(x, w):
        return in_torch(x, w, **options)  # float64 holds these sums exactly.

    convolution = convolution_of(x, w, **options)
    check_product(number, device, "conv_integer", convolution, (x, w), zero_shapes, exact)


def generators(device):
    return {launch.generator for launch in device.launches}


@each_target
def test_matmul_is_exact(target):
    device = GuardedDevice(target)
    for number in draws(16):
        check_matmul(number + 1000 * DOT_TARGETS.index(target), device)
    assert gemm.generate in generators(device)


@each_target
def test_convolution_is_exact(target):
    device = GuardedDevice(target)
    for number in draws(16):
        check_convolution(number + 1000 * DOT_TARGETS.index(target), device)
    assert gemm.generate in generators(device)


@pytest.mark.slow
@pytest.mark.parametrize("target", [NEON, NEON_WITH_SDOT], ids=dot_name)
def test_as_neon(target, tmp_path):
    device = GuardedDevice(target, tmp_path)
    for number in draws(8):
        check_matmul(number + 100 * len(target.features), device)
        check_convolution(number + 100 * len(target.features), device)
    assert gemm.generate in generators(device)


@each_target
@pytest.mark.parametrize("rows", [1, 9])
def test_every_pair_of_weights_meets_the_largest_bytes(target, rows):
    """These are the sums that saturate in 16 bits, and those that just do not."""
    a = np.uint8([[255, 255, 255, 255], [255, 254, 0, 255], [0, 255, 255, 1]] * 3)[:rows]
    pairs = np.indices((256, 256)).reshape(2, -1).astype(np.int8)
    b = np.concatenate([pairs, np.roll(pairs, 12345, axis=1)])

    def f(a):
        return emit("matmul_integer", [a, b, np.uint8(0)], NO_ATTRIBUTES)

    (y,) = run_compiled(f, a, device=GuardedDevice(target))
    np.testing.assert_array_equal(y, a.astype(np.int64) @ b)


@each_target
@pytest.mark.parametrize("side", [16, 17])
def test_the_largest_depthwise_sums_are_exact(target, side):
    """Past 258 terms, float32 would round them."""
    x, w = np.full((1, 24, side, 20), 255, np.uint8), np.full((24, 1, side, side), -128, np.int8)
    convolution, device = convolution_of(x.shape, w.shape, 1, 0, 1, 24), GuardedDevice(target)
    (y,) = run_compiled(
        lambda x: emit("conv_integer", [x, w, np.uint8(0), np.int8(127)], convolution),
        x,
        device=device,
    )
    assert (y == -255 * 255 * side * side).all() and depthwise.generate in generators(device)


def test_a_channel_multiplier_is_depthwise_too():
    rng, device = np.random.default_rng(0), GuardedDevice(DOT_TARGETS[0])
    x, w = (
        rng.integers(0, 256, (1, 9, 6, 7), np.uint8),
        rng.integers(-128, 128, (18, 1, 3, 3), np.int8),
    )
    convolution = convolution_of(x.shape, w.shape, 1, 0, 1, 9)
    (y,) = run_compiled(
        lambda x: emit("conv_integer", [x, w, np.uint8(0)], convolution), x, device=device
    )
    np.testing.assert_array_equal(y, in_torch(x, w, *convolution[:4]))
    assert depthwise.generate in generators(device)


@pytest.mark.parametrize("cores", [1, 3, 16])
def test_any_number_of_cores_covers_the_result(cores, monkeypatch):
    monkeypatch.setattr(chunks, "planned_cores", lambda: cores)
    rng = np.random.default_rng(cores)
    a, b = rng.integers(0, 256, (301, 700), np.uint8), rng.integers(-128, 128, (700, 530), np.int8)
    (y,) = run_compiled(lambda a: emit("matmul_integer", [a, b, np.uint8(9)], NO_ATTRIBUTES), a)
    np.testing.assert_array_equal(y, (a - 9.0) @ b)
