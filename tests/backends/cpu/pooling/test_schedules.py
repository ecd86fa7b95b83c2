"""Windows that overlap much must get a schedule that shares their work, and a right result."""

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.codegen import target
from strida.backends.cpu.pooling import forward
from strida.core.spec import Spec, Strided
from strida.ops.pooling.attributes import Pooling

PHOTO = np.random.default_rng(0).integers(0, 256, (90, 400, 3), np.uint8)
SIGNAL = np.random.default_rng(0).integers(0, 256, 250_000, np.uint8)


def schedule_for(x, config):
    y = Strided.dense(Spec(config.output_shape(x.shape), x.dtype), Strided.of(x).memory_order())
    (launch,) = forward.plan(target.host(), [Strided.of(x)], [y], Pooling("max", config))
    return type(launch.config.schedule).__name__


@pytest.mark.parametrize("x", [PHOTO, PHOTO[:, ::-1], np.rot90(PHOTO), PHOTO[:, ::2]])
@pytest.mark.parametrize(("window", "stride"), [(19, 1), (21, 5), (65, 16)])
def test_views_of_a_photo(x, window, stride):
    config = sd.PoolConfig(window, stride=stride, layout="HWC")
    windows = np.lib.stride_tricks.sliding_window_view(x, (window, window), (0, 1))
    expected = windows[::stride, ::stride].sum(axis=(3, 4))
    np.testing.assert_array_equal(sd.sum_pool(x, config), expected)
    assert schedule_for(x, config) == "Running"


@pytest.mark.parametrize("shape", [(250_000,), (125_000, 2)])
def test_very_long_windows(shape):
    x, window = SIGNAL.reshape(shape), 100_001
    config = sd.PoolConfig((window, 1)[: x.ndim], stride=1, layout="HW"[: x.ndim])
    sums = np.cumsum(np.insert(x, 0, 0, axis=0), axis=0)
    np.testing.assert_array_equal(sd.sum_pool(x, config), sums[window:] - sums[:-window])
    assert schedule_for(x, config) == "Running"
