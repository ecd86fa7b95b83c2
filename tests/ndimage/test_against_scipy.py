"""Drawn problems, with every mode, origin and even size, and windows larger than the array."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage as theirs

from strida import ndimage as ours
from tests.support.effort import draws

MODES = ("reflect", "nearest", "mirror", "wrap", "constant")
NUMPY_MODES = dict(zip(MODES, ("symmetric", "edge", "reflect", "wrap", "constant"), strict=True))
TYPES = ("uint8", "int8", "uint16", "int32", "float32", "float64")


def drawn_array(rng, dtype):
    """With rows that are short or span several blocks, in any memory order, at times with gaps."""
    rank = rng.choice([1, 2, 2, 2, 3, 3, 4])
    shape = rng.integers(1, [0, 400, 24, 9, 5][rank], rank)
    shape[rng.integers(max(rank - 2, 0), rank)] *= rng.choice([1, 1, 20])
    x = (rng.random(shape) * 120 - 60 * (dtype[0] != "u")).astype(dtype)
    if rng.random() < 0.3:
        x = x.transpose(rng.permutation(rank))[..., :: rng.choice([-1, 1, 2])]
    return x


def drawn_window(rng, x, largest):
    """The sizes, and the options that every filter takes."""
    axes = sorted(rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)].tolist())
    sizes = rng.integers(1, max(round(largest ** (1 / len(axes))), 2) + 1, len(axes)).tolist()
    origin = [int(rng.integers(-(n // 2), (n + 1) // 2)) for n in sizes]
    return sizes, {"axes": axes, "origin": origin, "mode": str(rng.choice(MODES)), "cval": 7}


def drawn_footprint(rng, sizes):
    footprint = rng.random(sizes) < rng.choice([0.3, 0.9, 1])
    footprint.flat[rng.integers(footprint.size)] = True
    return footprint


def by_scipy(name, x, sizes, *arguments, axes, mode, cval, **options):
    """On a padded array, since its own reflection goes wrong far outside a short axis."""
    widths = [(0, 0)] * x.ndim
    for axis, size in zip(axes, sizes, strict=True):
        widths[axis] = size, size
    constant = {"constant_values": cval} if mode == "constant" else {}
    padded = np.pad(x, widths, NUMPY_MODES[mode], **constant)[None]  # Its 1-D ranks differ too.
    result = getattr(theirs, name)(padded, *arguments, axes=[n + 1 for n in axes], **options)
    return result[0][tuple(slice(a, a + n) for (a, _), n in zip(widths, x.shape, strict=True))]


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["maximum_filter", "grey_erosion", "grey_dilation"])
def test_extremes(name, dtype):
    rng = np.random.default_rng([len(name), TYPES.index(dtype)])
    for _ in draws(12):
        sizes, options = drawn_window(rng, x := drawn_array(rng, dtype), 200)
        options["footprint"] = drawn_footprint(rng, sizes)
        expected = by_scipy(name, x, sizes, **options)
        assert_array_equal(getattr(ours, name)(x, **options), expected, str(options), strict=True)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("largest", [12, 900])
def test_ranks(dtype, largest):
    rng = np.random.default_rng([largest, TYPES.index(dtype)])
    for _ in draws(8):
        sizes, options = drawn_window(rng, x := drawn_array(rng, dtype), largest)
        options["footprint"] = footprint = drawn_footprint(rng, sizes)
        if 16 < footprint.sum() < 82:  # Their networks take long to compile, and have a test below.
            continue
        rank = int(rng.integers(footprint.sum()))
        expected = by_scipy("rank_filter", x, sizes, rank, **options)
        assert_array_equal(
            ours.rank_filter(x, rank, **options), expected, str(options), strict=True
        )


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("u1", 3), ("u1", 5), ("u1", 8), ("u1", 21), ("i1", 11), ("f4", 6), ("f4", 13), ("i8", 10)],
)
@pytest.mark.parametrize("channels", [(), (3,)])
def test_medians_of_an_image_of_several_tiles(dtype, size, channels):
    rng = np.random.default_rng(size)
    ramp = np.add.outer(np.arange(90), np.arange(600)).reshape(90, 600, *[1] * len(channels))
    x = ((ramp + rng.integers(0, 70, (90, 600, *channels))) % 256 - 128).astype(dtype)
    assert_array_equal(
        ours.median_filter(x, size, axes=(0, 1)), theirs.median_filter(x, size, axes=(0, 1))
    )


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["correlate", "convolve"])
def test_whole_weights_are_exact(name, dtype):
    rng = np.random.default_rng([len(name), TYPES.index(dtype)])
    for _ in draws(10):
        sizes, options = drawn_window(rng, x := drawn_array(rng, dtype), 60)
        x[...] = np.trunc(x)
        weights, options["output"] = rng.integers(-3, 4, sizes), rng.choice([None, np.int32])
        expected = by_scipy(name, x, sizes, weights, **options)
        assert_array_equal(getattr(ours, name)(x, weights, **options), expected, strict=True)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("name", ["uniform_filter", "gaussian_filter"])
def test_separable_filters(name, dtype):
    rng = np.random.default_rng([len(name), TYPES.index(dtype)])
    for _ in draws(10):
        sizes, options = drawn_window(rng, x := drawn_array(rng, dtype), 900)
        options |= {"mode": rng.choice(MODES, len(sizes)).tolist(), "cval": rng.choice([0, 7.5])}
        if name == "gaussian_filter":
            sizes, options["order"] = (
                [n / 8 + 0.5 for n in sizes],
                rng.integers(3) * (dtype[0] == "f"),
            )
            del options["origin"]
        result, expected = (getattr(each, name)(x, sizes, **options) for each in (ours, theirs))
        assert result.dtype == expected.dtype
        tolerance = {"float32": 2e-3, "float64": 1e-9}.get(dtype, len(sizes))
        assert_allclose(np.float64(result), expected, 1e-5, tolerance, err_msg=str(options))


@pytest.mark.parametrize("kind", ["erosion", "dilation", "opening", "closing"])
def test_binary_morphology(kind):
    rng = np.random.default_rng(len(kind))
    for _ in draws(15):
        x = drawn_array(rng, "int8") > -40
        sizes, window = drawn_window(rng, x, 12)
        options = {name: window[name] for name in ("axes", "origin")}
        options |= {"iterations": int(rng.integers(1, 4)), "border_value": int(rng.integers(2))}
        options |= {"mask": rng.random(x.shape) < 0.8} if rng.random() < 0.5 else {}
        structure, name = drawn_footprint(rng, sizes), f"binary_{kind}"
        expected = getattr(theirs, name)(x, structure, brute_force=True, **options)
        assert_array_equal(getattr(ours, name)(x, structure, **options), expected, strict=True)


@pytest.mark.parametrize("name", ["grey_opening", "grey_closing", "white_tophat", "black_tophat"])
@pytest.mark.parametrize("dtype", ["int16", "float64"])
def test_structures_with_heights(name, dtype):
    rng = np.random.default_rng(0)
    x, options = rng.integers(0, 99, (9, 70)).astype(dtype), {"origin": (0, -1), "mode": "wrap"}
    options |= {"structure": rng.integers(0, 9, (3, 4)), "footprint": drawn_footprint(rng, (3, 4))}
    assert_array_equal(getattr(ours, name)(x, **options), getattr(theirs, name)(x, **options))
