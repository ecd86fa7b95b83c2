import numpy as np
import pytest

import strida as sd
from tests.support.graphs import GuardedDevice, run_compiled
from tests.support.winograd import each_method, windows_of


@each_method
@pytest.mark.parametrize("fill", ["all channels", "one channel", "opposite pair", "one output"])
def test_pixels_that_the_loss_masks_do_not_reach_the_weights(target, choice, fill):
    clean = np.random.default_rng(0).normal(size=(2, 16, 16, 16)).astype("f4")
    x, dy = clean.copy(), np.ones_like(clean)
    outputs = slice(1 if fill == "one output" else None)
    dy[:, outputs, :, :7] = 0
    if fill == "opposite pair":
        x[0, 3, 5, 5], x[0, 3, 9, 5] = 1e20, -1e20
    else:
        x[0, 3 if fill == "one channel" else slice(None), :, :6] = 1e20

    def gradient(x, dy):
        w = sd.zeros((16, 16, 3, 3), dtype=x.dtype)
        return sd.vjp(lambda w: sd.nn.conv(x, w, padding=1), w)[1](dy)

    (dw,) = run_compiled(gradient, x, dy, device=GuardedDevice(target, choice=choice))
    expected = np.einsum("nihwrc,nohw->oirc", windows_of(clean, [(1, 1)] * 2), dy)
    np.testing.assert_allclose(dw[outputs], expected[outputs], atol=1e-3)


@each_method
@pytest.mark.parametrize("channels", [3, slice(None)])
def test_a_hot_pixel_reaches_only_the_taps_whose_dy_meets_it(target, choice, channels):
    rng = np.random.default_rng(1)
    x, dy = rng.normal(size=(2, 2, 16, 16, 16)).astype("f4")
    dy *= rng.random(dy.shape) < 0.25  # As under max pooling.
    x[0, channels, 9, 9] = 1e6

    def gradient(x, dy):
        w = sd.zeros((16, 16, 3, 3), dtype=x.dtype)
        return sd.vjp(lambda w: sd.nn.conv(x, w, padding=1), w)[1](dy)

    (dw,) = run_compiled(gradient, x, dy, device=GuardedDevice(target, choice=choice))
    expected = np.einsum("nihwrc,nohw->oirc", windows_of(x, [(1, 1)] * 2), dy)
    np.testing.assert_allclose(dw, expected, rtol=1e-5, atol=1e-3)
