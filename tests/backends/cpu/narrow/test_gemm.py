"""Products with narrow weights against NumPy, with every array beside a protected page."""

import numpy as np
import pytest

from strida.backends.cpu.narrow import gemm
from strida.ops.quantised import Blocks
from strida.tensor.dispatch import emit
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_same, run_compiled
from tests.support.kernels import TARGETS
from tests.support.narrow_weights import check_blocks, check_halves


def check_on_cpu(check, number, device):
    check(number, device)
    assert device.launches[-1].generator is gemm.generate, number


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
@pytest.mark.parametrize(("check", "count"), [(check_blocks, 30), (check_halves, 10)])
def test_narrow_weights_agree_with_numpy(target, check, count):
    for number in draws(count):
        check_on_cpu(check, number + 1000 * TARGETS.index(target), GuardedDevice(target))


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_blocks, check_halves])
def test_narrow_weights_as_neon(check, tmp_path):
    for number in range(5000, 5006):
        check_on_cpu(check, number, GuardedDevice(NEON, tmp_path))


@pytest.mark.parametrize("rows", [1, 7])
def test_halves_are_summed_in_float32(rows):
    a, w = np.ones((rows, 4000), np.float16), np.ones((4000, 64), np.float16)
    w[0] = 2048  # Beside which float16 would lose each 1.
    assert_same(run_compiled(lambda a: a @ w, a), [np.full((rows, 64), 6047, np.float16)], slack=0)


@pytest.mark.parametrize("rows", [1, 7])
def test_a_weight_of_zero_hides_a_large_activation(rows):
    """It would not if the zero point were subtracted after summing."""
    a, w = np.ones((rows, 32), np.float32), np.full((32, 16), 201, np.uint8)
    a[:, 5], w[5] = 1e30, 200
    others = np.ones((1, 16), np.float32), np.full((1, 16), 200, np.uint8)
    (y,) = run_compiled(lambda a: emit("matmul_dequantized", [a, w, *others], Blocks(8, 32)), a)
    assert (y == 31).all()
