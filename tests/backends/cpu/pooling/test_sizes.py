"""What changes with size: 64-bit offsets, long sums, and scratch memory."""

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.codegen import target
from strida.backends.cpu.pooling.backward import kernel as backward
from strida.core.spec import Spec, Strided
from strida.ops.pooling.attributes import Pooling


@pytest.fixture(scope="module")
def huge():
    """More than 2**31 elements, all zero but two. Untouched pages take no memory."""
    x = np.zeros((2**15 + 8, 2**16), np.uint8)
    x[5, 9], x[-3, -6] = 100, 200
    return x


def test_more_than_2_to_the_31_elements(huge):
    y = np.asarray(sd.max_pool(huge, 4, layout="HW"))
    assert (y[1, 2], y[-1, -2], np.count_nonzero(y)) == (100, 200, 2)
    assert sd.sum_pool(huge, huge.shape, layout="HW").tolist() == [[300]]


@pytest.mark.slow
def test_an_index_past_2_to_the_31(huge):
    y, indices = sd.adaptive_max_pool(huge, (2, 1), layout="HW", return_indices=True)
    assert y.tolist() == [[100], [200]]
    assert indices.tolist() == [[5 * 2**16 + 9], [huge.size - 2 * 2**16 - 6]]


@pytest.mark.slow
def test_a_gradient_of_more_than_2_to_the_31_elements(huge):
    dy = np.broadcast_to(np.float16(3), (len(huge) // 4, 2**14))
    dx = np.asarray(sd.max_pool_grad(huge, dy, 4, layout="HW"))
    assert (dx[-3, -6], dx[-4, -8], dx[-4, -4], dx[-4:].sum(dtype=float)) == (3, 0, 3, 3 * 2**14)


def test_a_long_float32_mean_keeps_its_digits():
    x = np.full((1, 1, 3000, 3000), 0.1, np.float32)
    assert np.asarray(sd.adaptive_avg_pool(x, 1)) == np.float32(0.1)


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16"])
@pytest.mark.parametrize("window", [2, 6, 7, 8, 14, 255, 256, 258, 3969, 8000])
def test_integer_means_round_exactly_for_every_remainder(dtype, window):
    """Windows slide from all low to all high, so their sums pass through every step between."""
    limits = np.iinfo(dtype)
    levels = [limits.min, limits.min + 1, limits.max - 1, limits.max]
    x = np.repeat(np.array(levels, dtype), window)
    sums = np.convolve(x.astype(np.int64), np.ones(window, np.int64), "valid")
    y = sd.avg_pool(x, window, stride=1, layout="L")
    np.testing.assert_array_equal(y, np.rint(sums / window))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize(("window", "stride"), [(3, 2), (13, 1)])
def test_scratch_does_not_grow_with_the_batch(order, window, stride):
    pooling = Pooling("max", sd.PoolConfig(window, stride=stride))

    def scratch_bytes(batch):
        shape = (batch, 64, 112, 112)
        shapes = (shape, pooling.config.output_shape(shape))
        x, dy = (Strided.dense(Spec(shape, sd.float32), order) for shape in shapes)
        return backward.plan(target.host(), [x, dy], [x], pooling)[0].scratch_bytes

    assert scratch_bytes(10) == scratch_bytes(10_000) < 16 * 2**20
