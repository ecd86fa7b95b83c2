import numpy as np
import pytest

import strida as sd
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_same, run_compiled, run_eagerly
from tests.support.kernels import TARGETS
from tests.support.random_kernels import check_random_product


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_products_agree_with_numpy(target):
    for number in draws(30):
        check_random_product(
            number + 100 * TARGETS.index(target), GuardedDevice(target, choice=number)
        )


@pytest.mark.slow
def test_products_as_neon(tmp_path):
    for number in range(1000, 1006):
        check_random_product(number, GuardedDevice(NEON, tmp_path))


def test_a_long_product_keeps_its_accuracy():
    a, b = np.random.default_rng(0).random((2, 8, 2**17), np.float32)
    (result,) = run_compiled(lambda a, b: a @ b.T, a, b)
    np.testing.assert_allclose(result, a.astype(float) @ b.astype(float).T, rtol=2e-6)


def test_nan_and_infinity_stay_in_their_rows_and_columns():
    a, b = np.ones((7, 5), np.float32), np.ones((5, 19), np.float32)
    a[6, 4], b[0, 18] = np.nan, np.inf
    assert_same(run_compiled(sd.matmul, a, b), run_eagerly(sd.matmul, a, b))
