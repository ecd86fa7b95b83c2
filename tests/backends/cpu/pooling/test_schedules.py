"""Windows that overlap much must get a schedule that shares their work, and a right result."""

import random

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.codegen import target
from strida.backends.cpu.pooling import forward
from strida.core.spec import Spec, Strided
from strida.ops.pooling.attributes import Pooling
from tests.support.problems import placed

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


@pytest.mark.parametrize("x", [PHOTO[:, ::-1], np.rot90(PHOTO), PHOTO[::-1, ::-1, ::-1]])
@pytest.mark.parametrize(("window", "schedules"), [(2, {"Rows"}), (30, {"Spans", "Columns"})])
def test_flipped_rows_are_loaded_by_vectors(x, window, schedules):
    """Which schedule takes a wide window depends on the width of the host's vectors."""
    config = sd.PoolConfig(window, layout="HWC")
    windows = np.lib.stride_tricks.sliding_window_view(x, (window, window), (0, 1))
    windows = windows[::window, ::window]
    np.testing.assert_array_equal(sd.max_pool(x, config), windows.max(axis=(3, 4)))
    assert schedule_for(x, config) in schedules


@pytest.mark.parametrize(
    ("window", "stride", "channels"),
    [
        ((5, 11, 1), (5, 1, 1), 37),
        ((9, 1, 2), (1, 1, 2), 70),
        ((1, 3, 3), 1, 12),
        ((8, 15, 20), (1, 2, 1), 9),
        ((1, 16, 40), (1, 16, 17), 9),
    ],
)
@pytest.mark.parametrize("reducer", ["max", "sum"])
def test_channels_last_windows_share_work_along_any_axis(window, stride, channels, reducer):
    config = sd.PoolConfig(window, stride=stride, padding="same", layout="DHWC")
    x = np.random.default_rng(0).integers(0, 50, (9, 16, 41, channels)).astype(np.float32)
    pooling = Pooling(reducer, config, return_indices=reducer == "max")
    problem = placed(random.Random(1), f"{reducer}_pool", pooling, [x])
    assert schedule_for(x, config) == "Ring"
    problem.run(target.host())
    problem.check()
