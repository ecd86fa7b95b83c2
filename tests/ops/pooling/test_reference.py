"""The NumPy reference against plain loops that share no code with it, geometry included."""

import itertools
import math
from fractions import Fraction

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd
from strida.core.pool_config import AdaptiveConfig
from strida.ops.pooling.attributes import Pooling

TRIALS = 40


def sliding_axis(size, window, stride, dilation, before, after, ceil_mode):
    """For each window, its taps that lie on data or on explicit padding."""
    windows = []
    for start in itertools.count(-before, stride):
        taps = [start + tap * dilation for tap in range(window)]
        room = size + after - 1 - taps[-1]
        if room >= 0 or (ceil_mode and start < size):
            windows.append([tap for tap in taps if tap < size + after])
        if room <= 0:
            return windows


def adaptive_axis(size, bins):
    edges = [Fraction(i * size, bins) for i in range(bins + 1)]
    return [range(math.floor(low), math.ceil(high)) for low, high in itertools.pairwise(edges)]


def random_sliding_axis(rng, size, ceil_mode):
    while True:
        options = [*rng.integers(1, 4, 3).tolist(), *rng.integers(0, 3, 2).tolist()]
        windows = sliding_axis(size, *options, ceil_mode)
        if windows and all(any(0 <= tap < size for tap in taps) for taps in windows):
            return options, windows


def random_geometry(rng, adaptive):
    """A plane's shape, a configuration, and each axis's windows."""
    shape = rng.integers(1, 6, rng.integers(1, 4)).tolist()
    if adaptive:
        bins = rng.integers(1, 6, len(shape)).tolist()
        return shape, AdaptiveConfig(tuple(bins)), list(map(adaptive_axis, shape, bins))
    ceil_mode = bool(rng.integers(2))
    options, axes = zip(*(random_sliding_axis(rng, n, ceil_mode) for n in shape), strict=True)
    window, stride, dilation, before, after = zip(*options, strict=True)
    padding = list(zip(before, after, strict=True))
    config = sd.PoolConfig(
        window, stride=stride, dilation=dilation, padding=padding, ceil_mode=ceil_mode
    )
    return shape, config, axes


def walk(x, axes, nodata):
    """For each result: its position, its usable elements by position, and its count of padding."""
    for position in np.ndindex(*x.shape[:2], *map(len, axes)):
        taps = itertools.product(*(axis[i] for axis, i in zip(axes, position[2:], strict=True)))
        elements, padding = {}, 0
        for tap in taps:
            if not all(0 <= i < size for i, size in zip(tap, x.shape[2:], strict=True)):
                padding += 1
            elif not same(value := x[position[:2] + tap].item(), nodata):
                elements[position[:2] + tap] = value
        yield position, elements, padding


def same(a, b):
    return a == b or (a != a and b != b)


def reduce(values, padding, pooling):
    if any(map(math.isnan, values)):
        return math.nan
    if pooling.reducer == "avg":
        count = len(values) + padding * pooling.count_include_pad
        if isinstance(values[0], int):
            exact = Fraction(sum(values), count)
            if round(exact) == pooling.nodata:
                return pooling.nodata + (-1 if exact < pooling.nodata else 1)
            return round(exact)
        mean = sum(values) / count
        return math.nextafter(mean, math.inf) if mean == pooling.nodata else mean
    if pooling.reducer == "lp":
        return sum(abs(value) ** pooling.p for value in values) ** (1 / pooling.p)
    return {"max": max, "min": min, "sum": sum}[pooling.reducer](values)


def derivatives(elements, y, padding, pooling):
    if pooling.reducer in ("max", "min"):
        winners = [element for element, value in elements.items() if same(value, y)]
        winners = winners[:1] if pooling.ties == "first" else winners
        return dict.fromkeys(winners, 1 / len(winners) if pooling.ties == "split" else 1)
    if pooling.reducer == "lp":
        power = pooling.p - 1
        return {
            element: math.copysign((abs(v) / y) ** power, v) for element, v in elements.items() if v
        }
    count = len(elements) + padding * pooling.count_include_pad
    return dict.fromkeys(elements, 1 / count if pooling.reducer == "avg" else 1)


def by_loops(x, dy, axes, pooling):
    y, indices = np.full(dy.shape, pooling.nodata, object), np.full(dy.shape, -1)
    dx = np.zeros(x.shape)
    for position, elements, padding in walk(x, axes, pooling.nodata):
        if elements:
            y[position] = reduce(list(elements.values()), padding, pooling)
            slopes = derivatives(elements, y[position], padding, pooling)
            for element, slope in slopes.items():
                dx[element] += slope * dy[position]
            if pooling.return_indices:
                indices[position] = np.ravel_multi_index(min(slopes)[2:], x.shape[2:])
    return y, indices, dx


def random_input(rng, shape, dtype):
    """Few distinct values, so that ties and nodata are common; and a nodata to go with them."""
    if dtype == "float64":
        x = rng.choice([-2.5, -1, 0, 1, 3, np.nan], shape, p=[0.19] * 5 + [0.05])
        return x, [None, 1, math.nan][rng.integers(3)]
    limits = np.iinfo(dtype)
    x = rng.choice(np.array([limits.min, 1, 2, limits.max], dtype), shape)
    return x, [None, 1][rng.integers(2)]


@pytest.mark.parametrize("dtype", ["float64", "int8", "uint32"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("max_pool", {"return_indices": True}),
        ("max_pool", {"return_indices": True, "ties": "all"}),
        ("min_pool", {"return_indices": True, "ties": "split"}),
        ("avg_pool", {}),
        ("avg_pool", {"count_include_pad": True}),
        ("sum_pool", {}),
        ("lp_pool", {"p": 2.0}),
        ("lp_pool", {"p": 1.5}),
        ("adaptive_max_pool", {"return_indices": True}),
        ("adaptive_avg_pool", {}),
    ],
    ids=str,
)
def test_the_reference_agrees_with_plain_loops(name, options, dtype):
    rng = np.random.default_rng(0)
    adaptive = name.startswith("adaptive")
    for _ in range(TRIALS):
        shape, config, axes = random_geometry(rng, adaptive)
        x, nodata = random_input(rng, (1, 2, *shape), dtype)
        dy = rng.normal(size=(1, 2, *map(len, axes)))
        pooling = Pooling(name.split("_")[-2], config, None if adaptive else nodata, **options)
        expected_y, expected_indices, expected_dx = by_loops(x, dy, axes, pooling)

        y, *indices = sd.ops.get(name).reference([x], pooling)
        (dx,) = sd.ops.get(f"{name}_grad").reference([x, dy], pooling)
        assert_allclose(
            y, expected_y.astype(y.dtype), rtol=1e-12, strict=True, err_msg=str(pooling)
        )
        assert_allclose(dx, expected_dx, atol=1e-12, strict=True, err_msg=str(pooling))
        if pooling.return_indices:
            assert_array_equal(indices[0], expected_indices, strict=True, err_msg=str(pooling))
