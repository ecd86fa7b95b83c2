import collections
from fractions import Fraction

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import strida as sd

PLAIN = {
    "mean": lambda elements: round(Fraction(sum(elements), len(elements))),
    "max": max,
    "min": min,
    "median": lambda elements: sorted(elements)[(len(elements) - 1) // 2],
    "mode": lambda elements: collections.Counter(sorted(elements)).most_common(1)[0][0],
}


def by_loops(x, factors, method, nodata, edge):
    shape = [
        n // f if edge == "trim" else -(-n // f) for n, f in zip(x.shape, factors, strict=True)
    ]
    result = np.empty(shape, x.dtype)
    for place in np.ndindex(*shape):
        block = x[tuple(slice(n * f, (n + 1) * f) for n, f in zip(place, factors, strict=True))]
        elements = [element for element in block.ravel().tolist() if element != nodata]
        result[place] = PLAIN[method](elements) if elements else nodata
    return result


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.slow
def test_any_rank_agrees_with_plain_loops(seed):
    rng, rank, method = np.random.default_rng(seed), seed % 8, list(PLAIN)[seed % 5]
    factors, edge = rng.choice([1, 2, 2, 3], rank).tolist(), rng.choice(["partial", "trim"])
    shape = [int(rng.integers(f if edge == "trim" else 1, 9 if rank < 5 else 5)) for f in factors]
    x, options = (
        np.asarray(rng.integers(0, 7, shape, np.uint16)),
        {"nodata": (None, 0)[seed % 3 == 0], "edge": edge},
    )
    expected = by_loops(x, factors, method, **options)
    lazy = sd.downsample(
        da.from_array(x, rng.integers(2, 5, rank).tolist()), factors, method, **options
    )
    compiled = sd.jit(lambda x: sd.downsample(x, factors, method, **options))
    for result in (sd.downsample(x, factors, method, **options), lazy.compute(), compiled(x)):
        assert_array_equal(np.asarray(result), expected, strict=True)


def test_on_a_device_and_under_grad(device):
    x = sd.asarray(np.float32([[1, 3, 8]]), device=device)
    assert sd.downsample(x, (1, 2)).tolist() == [[2, 8]]
    assert sd.grad(lambda x: sd.sum(sd.downsample(x, (1, 2))))(x).tolist() == [[0.5, 0.5, 1]]


def test_an_empty_batch():
    for x in (np.ones((0, 5)), da.ones((0, 5))):
        assert np.asarray(sd.downsample(x, (1, 2))).shape == (0, 3)


@pytest.mark.parametrize(
    ("factors", "options", "message"),
    [
        ((2,), {}, "one int for each axis"),
        ((2, 0), {}, "at least 1"),
        ((2, 2), {"method": "area"}, "method must be one of"),
        ((2, 5), {"edge": "trim"}, "no block of 5 cells fits axis 1"),
        ((2, 2), {"nodata": -1}, "does not fit uint8"),
    ],
)
@pytest.mark.parametrize("ones", [np.ones, da.ones])
def test_refusals(factors, options, message, ones):
    with pytest.raises(sd.StridaError, match=f"downsample: .*{message}"):
        sd.downsample(ones((4, 4), dtype="u1"), factors, **options)


def test_one_factor_is_for_all_axes():
    assert sd.downsample(np.arange(8).reshape(2, 4), 2, "max").tolist() == [[5, 7]]


@pytest.mark.parametrize(("edge", "boundary"), [("partial", "pad"), ("trim", "trim")])
@pytest.mark.parametrize("is_lazy", [False, True])
def test_a_labelled_array_with_factors_by_name(edge, boundary, is_lazy):
    xarray = pytest.importorskip("xarray")
    days = np.datetime64("2020-01-01", "ns") + np.arange(4) * np.timedelta64(1, "D")
    coordinates = {"time": days, "x": np.arange(5) * 10, "band": ["red"], "crs": 4326}
    x = xarray.DataArray(np.arange(20.0).reshape(4, 1, 5), coordinates, ("time", "band", "x"), "t")
    y = sd.downsample(x.chunk(2) if is_lazy else x, {"x": 2, "time": 2}, edge=edge)
    assert (y.chunks is not None) == is_lazy
    xarray.testing.assert_identical(y, x.coarsen(x=2, time=2, boundary=boundary).mean())
    with pytest.raises(sd.ShapeError, match=r"names \['z'\]"):
        sd.downsample(x, {"z": 2})
