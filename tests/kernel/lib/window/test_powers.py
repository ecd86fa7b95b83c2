import numpy as np
import pytest

import strida as sd
from strida.kernel.lib.window.powers import raised
from strida.ops.pooling.attributes import Pooling
from tests.kernel.lib.test_maths import MAGNITUDES, mapped

NORMAL = np.where((MAGNITUDES > 0) & (MAGNITUDES < 1e-300), 1, MAGNITUDES)


@pytest.mark.parametrize("p", [-15, -0.3, 1 / 16, 1 / 3, 1.7, 5.9])
@np.errstate(all="ignore")
def test_rough_powers(p):
    result, expected = mapped(lambda x: raised(x, p, is_rough=True), NORMAL), NORMAL**p
    # The last binade may round to infinity.
    result, expected = (np.minimum(each, 1e308) for each in (result, expected))
    np.testing.assert_allclose(result, expected, rtol=1e-9, atol=1e-307)


@pytest.mark.parametrize("p", [0.7, 1.5, 2, 2.5, 3, 6, 20.3, 70])
@pytest.mark.parametrize(
    ("dtype", "scales", "tolerance"),
    [("float32", [1e-37, 1, 1e36], 2e-7), ("float64", [1e-305, 1, 1e305], 5e-14)],
)
def test_norms_and_gradients_at_the_ends_of_the_range(dtype, scales, tolerance, p, device):
    x = np.random.default_rng(0).uniform(0.5, 2, (1, 3, 9)) * np.reshape(scales, (3, 1))
    x, dy = x.astype(dtype), np.ones((1, 3, 7), dtype)
    units = 2.0 ** np.round(np.log2(np.reshape(scales, (3, 1, 1))))
    windows = np.lib.stride_tricks.sliding_window_view(x, 3, -1) / units
    norms = (windows**p).sum(-1, keepdims=True) ** (1 / p)
    shares = (windows / norms) ** (p - 1)
    dx = sum(np.pad(shares[..., tap], ((0, 0), (0, 0), (tap, 2 - tap))) for tap in range(3))
    x, dy = (sd.asarray(each, device=device) for each in (x, dy))
    np.testing.assert_allclose(sd.lp_pool(x, 3, stride=1, p=p), (norms * units)[..., 0], tolerance)
    np.testing.assert_allclose(sd.lp_pool_grad(x, dy, 3, stride=1, p=p), dx, tolerance)


def test_a_nan_past_the_last_of_many_windows_gets_no_gradient():
    x = np.ones((1, 1, 101), np.float32)
    x[..., -2:] = np.inf, np.nan
    dx = sd.lp_pool_grad(x, -np.ones((1, 1, 26), np.float32), 50, stride=2, p=2.5)
    np.testing.assert_array_equal(np.asarray(dx)[0, 0, -2:], [np.nan, 0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("p", [0.7, 2, 2.5, 20.3])
def test_every_pair_of_special_values(dtype, p):
    specials = [0, np.finfo(dtype).smallest_subnormal * 2**20, -1e-3, 3, np.inf, np.nan]
    # The last element lies under no window.
    x = np.array([[[a, b, b, a, b, a] for a in specials for b in specials]], dtype)
    pooling = Pooling("lp", sd.PoolConfig(3, stride=2), p=p)
    dy = np.ones_like(x[..., :2])
    for name, inputs in (("lp_pool", [x]), ("lp_pool_grad", [x, dy])):
        (expected,) = sd.ops.get(name).reference(inputs, pooling)
        result = getattr(sd, name)(*inputs, 3, stride=2, p=p)
        np.testing.assert_allclose(result, expected, 1e-6, np.finfo(dtype).tiny)
