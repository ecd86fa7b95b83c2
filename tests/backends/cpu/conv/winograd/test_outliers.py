"""A value must not spoil results whose windows do not hold it, whatever the schedule."""

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.conv.winograd import forward as winograd
from tests.support.effort import draws
from tests.support.graphs import GuardedDevice, run_compiled
from tests.support.winograd import each_method, windows_of

LARGEST = float(np.finfo("f4").max)


def with_outliers(rng, shape):
    """Hot pixels, filled boxes and edges, in one channel or in all."""
    x = rng.normal(size=shape) * 10.0 ** rng.choice([0, 0, -6, 6])
    for _ in range(rng.choice([0, 1, 1, 2, 6])):
        value = rng.choice(
            [np.nan, np.inf, 0, 20, 10 ** rng.uniform(1, 4), 10 ** rng.uniform(4, 30)]
        )
        key = [
            rng.choice([rng.integers(n), 0, -1, slice(rng.integers(n), None), slice(None)])
            for n in shape
        ]
        x[tuple(key)] = value * rng.choice([-1, 1])
    return x.astype("f4")


def assert_within_bound(result, expected, bound, message):
    """Where no order of summing overflows, it is finite and close. A NaN is never hidden."""
    is_safe = bound < LARGEST
    assert (abs(result - expected)[is_safe] <= 1e-4 * bound[is_safe] + 1e-30).all(), message
    assert not np.isfinite(result[~np.isfinite(expected)]).any(), message


def flat_windows(x, padding):
    """N, C, results, taps."""
    return windows_of(x, padding).reshape(*x.shape[:2], -1, 3 ** len(padding))


def flat(x):
    return np.reshape(x, (*x.shape[:2], -1))


def check_convolution(result, x, w, padding, message):
    windows, w = flat_windows(x, padding), flat(w).astype(float)
    expected = np.einsum("nipt,oit->nop", windows, w)
    bound = abs(windows).max((1, 3))[:, None] * abs(w).sum((1, 2))[:, None]
    assert_within_bound(flat(result), expected, bound, message)


def check_weight_gradient(result, x, dy, padding, message):
    windows, dy = flat_windows(x, padding), flat(dy).astype(float)
    expected = np.einsum("nipt,nop->oit", windows, dy)
    bound = abs(windows).max((0, 2)) * abs(dy).sum((0, 2))[:, None, None]
    assert_within_bound(flat(result), expected, bound, message)


@np.errstate(all="ignore")
def check_layer(seed, rank, device):
    rng = np.random.default_rng(seed)
    inputs, outputs = rng.choice([8, 16, 19], 2).tolist()
    padding = rng.choice([1, 1, 1, 0, 2], (rank, 2)).tolist()
    x = with_outliers(rng, (2, inputs, *rng.integers(3, [5, 15, 15][-rank:])))
    dy = with_outliers(rng, (2, outputs, *windows_of(x, padding).shape[2 : x.ndim]))
    w = rng.normal(size=(outputs, inputs, *[3] * rank)).astype("f4")
    if rng.random() < 0.3:  # With one tap for each output, no other product widens the bound.
        w *= abs(w) == abs(w).max(tuple(range(1, w.ndim)), keepdims=True)
    if rng.random() < 0.1:
        w[0, 0, 1, 0] = rng.choice([np.nan, np.inf, 1e30])

    def layer(x, w, dy):
        y, pull_back = sd.vjp(lambda x, w: sd.nn.conv(x, w, padding=padding), x, w)
        return y, *pull_back(dy)

    y, dx, dw = run_compiled(layer, x, w, dy, device=device)
    check_convolution(y, x, w, padding, f"y of {seed}")
    mirrored = np.flip(w.swapaxes(0, 1), tuple(range(2, w.ndim)))
    check_convolution(dx, dy, mirrored, 2 - np.array(padding), f"dx of {seed}")
    check_weight_gradient(dw, x, dy, padding, f"dw of {seed}")


@each_method
@pytest.mark.parametrize(("rank", "count"), [(2, 60), (3, 20)])
def test_errors_follow_the_values_in_each_window(target, choice, rank, count):
    device = GuardedDevice(target, choice=choice)
    for seed in draws(count):
        check_layer(seed, rank, device)
    assert any(launch.generator is winograd.generate for launch in device.launches)


@each_method
@pytest.mark.parametrize(("window", "stride", "dilation"), [(1, 1, 1), (2, 2, 1), (4, 1, 2)])
@pytest.mark.slow
def test_a_volume_may_have_any_window_along_its_first_axis(
    target, choice, window, stride, dilation
):
    import torch  # The portable tests, which are those that are not slow, run without it.

    rng, device = np.random.default_rng(0), GuardedDevice(target, choice=choice)
    x, w = rng.normal(size=(2, 11, 7, 6, 9)), rng.normal(size=(40, 11, window, 3, 3))
    options = {"stride": (stride, 1, 1), "dilation": (dilation, 1, 1), "padding": 1}

    def layer(x, w):
        y, pull_back = sd.vjp(lambda x, w: sd.nn.conv(x, w, **options), x, w)
        return y, *pull_back(y)

    results = run_compiled(layer, x.astype("f4"), w.astype("f4"), device=device)
    assert any(launch.generator is winograd.generate for launch in device.launches)
    leaves = [torch.tensor(each, requires_grad=True) for each in (x, w)]
    y = torch.nn.functional.conv3d(*leaves, **options)
    for ours, theirs in zip(results, (y.detach(), *torch.autograd.grad(y, leaves, y)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5 * float(theirs.abs().max()))


@each_method
def test_a_fill_near_the_largest_number_does_not_overflow(target, choice):
    x, w = np.full((1, 8, 12, 12), -LARGEST, "f4"), np.full((8, 8, 3, 3), 2**-7, "f4")
    (y,) = run_compiled(sd.nn.conv, x, w, device=GuardedDevice(target, choice=choice))
    np.testing.assert_allclose(y, -LARGEST * 72 / 128, rtol=1e-6)
