"""Kinds of arrays, `output`, tracing, NaN and refusals."""

import inspect

import dask.array as da
import numpy as np
import pytest
import xarray
from numpy.testing import assert_allclose, assert_array_equal
from scipy import ndimage as theirs

import strida as sd
from strida import ndimage

RNG = np.random.default_rng(0)
X = RNG.random((11, 14))
CROSS = ndimage.generate_binary_structure(2, 1)
MODES = ("reflect", "nearest", "mirror", "wrap", "constant")
NAMES = [
    name
    for m in (ndimage.order, ndimage.linear, ndimage.grey, ndimage.binary)
    for name in m.__all__
]
DIFFERENTIABLE = {
    "gaussian": lambda x, **options: ndimage.gaussian_filter(x, (1, 4), (0, 1), **options),
    "uniform": lambda x, **options: ndimage.uniform_filter(x, (4, 9), origin=(1, -2), **options),
    "convolve": lambda x, **options: ndimage.convolve(x, [[1, 0, -2], [3, 4, 0]], **options),
    "box": lambda x, **options: ndimage.maximum_filter(x, (2, 5), origin=(-1, 1), **options),
    "cross": lambda x, **options: ndimage.minimum_filter(x, footprint=CROSS, **options),
    "heights": lambda x, **options: ndimage.grey_opening(x, structure=X[:2, :3] / 9, **options),
}
FILTERS = DIFFERENTIABLE | {
    "median": lambda x, **options: ndimage.median_filter(x, (3, 4), **options)
}


@pytest.mark.parametrize("name", NAMES)
def test_the_signature_is_scipys(name):
    def described(module):
        return [
            (p.name, p.kind, p.default)
            for p in inspect.signature(getattr(module, name)).parameters.values()
        ]

    assert described(sd.ndimage) == described(theirs)


def test_each_kind_of_array_gives_its_own_kind():
    expected = theirs.maximum_filter(X, 3)
    labelled = xarray.DataArray(X, {"y": np.arange(11) * 2.5}, ("y", "x"), "heights", {"unit": "m"})
    for x in (X, sd.asarray(X), da.from_array(X, 4), labelled, labelled.chunk(5)):
        y = ndimage.maximum_filter(x, 3)
        assert type(y) is type(x)
        assert_array_equal(y, expected)
    assert y.identical(labelled.copy(data=expected)) and y.chunks is not None
    assert_array_equal(ndimage.maximum_filter(input=X.tolist(), size=3), expected, strict=True)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("mode", MODES)
def test_chunks_have_borders_only_at_the_arrays_edges(name, mode):
    x = np.tile(X, (2, 3))
    lazy = FILTERS[name](da.from_array(x, ((9, 1, 12), (2, 20, 19, 1))), mode=mode, cval=0.5)
    assert_allclose(lazy.compute(), FILTERS[name](x, mode=mode, cval=0.5), atol=1e-12)


def test_masks_stay_lazy():
    x, mask = X > 0.3, da.from_array(X < 0.9, 6)
    lazy = ndimage.binary_closing(da.from_array(x, 5), iterations=2, mask=mask)
    assert_array_equal(lazy.compute(), theirs.binary_closing(x, iterations=2, mask=X < 0.9))


@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.parametrize("mode", MODES)
def test_gradients_agree_with_differences(name, mode):
    dy, direction = RNG.normal(size=(2, *X.shape))

    def loss(x):
        return sd.sum(DIFFERENTIABLE[name](x, mode=mode, cval=0.5) * dy)

    slope = (float(loss(X + 1e-7 * direction)) - float(loss(X - 1e-7 * direction))) / 2e-7
    gradient = sd.jit(sd.grad(loss)) if mode == "mirror" else sd.grad(loss)
    assert_allclose(np.sum(np.asarray(gradient(X)) * direction), slope, rtol=1e-5)


@pytest.mark.parametrize("name", FILTERS)
def test_a_compiled_filter_serves_any_shape(name):
    compiled = sd.jit(lambda x: FILTERS[name](x * 2), dynamic=True)
    for x in (X, X[:7, 2:], np.tile(X, (3, 9))):
        assert_allclose(compiled(x), FILTERS[name](x * 2), atol=1e-12)


@pytest.mark.parametrize("name", FILTERS)
def test_output_may_be_the_input(name):
    x = X.copy()
    assert FILTERS[name](x, output=x) is x
    assert_array_equal(x, FILTERS[name](X))
    assert FILTERS[name](X, output="float32").dtype == np.float32


@pytest.mark.parametrize("size", [3, 4, 11])
@pytest.mark.parametrize("name", ["uniform", "maximum", "minimum", "median"])
def test_a_nan_spoils_just_the_windows_that_hold_it(name, size):
    x = np.float32(RNG.random((30, 70)))
    x[5, 9] = x[29, 40] = np.nan
    y, spoilt = (
        getattr(ndimage, f"{name}_filter")(x, size),
        theirs.maximum_filter(np.isnan(x), size),
    )
    assert_array_equal(np.isnan(y), spoilt)
    clean = getattr(theirs, f"{name}_filter")(np.nan_to_num(x), size)
    assert_allclose(y[~spoilt], clean[~spoilt], rtol=1e-5)


def test_odd_but_valid_input():
    for x in (X.astype(">f8"), X[:0], np.broadcast_to(X[0], X.shape), X > 0.5, np.array(2.0)):
        assert_array_equal(ndimage.median_filter(x, 3), theirs.median_filter(x, 3))
    wide = np.uint64([[2**64 - 1, 2**64 - 2, 3]])
    assert ndimage.minimum_filter1d(wide, 2).tolist() == [[2**64 - 1, 2**64 - 2, 3]]
    x, weights = X + 1j * X[::-1], [[1j, 2], [0, 1 - 1j]]
    for name in ("correlate", "convolve"):
        assert_allclose(getattr(ndimage, name)(x, weights), getattr(theirs, name)(x, weights))
    options = {"output": float, "mode": "constant", "cval": 0.5}
    assert ndimage.minimum_filter(np.uint8([3, 4, 5]), 3, **options).tolist() == [0.5, 3, 0.5]


@pytest.mark.parametrize("axes", [(2, 0), (2, 0, 1)])
def test_axes_in_any_order_mean_what_they_do_in_scipy(axes):
    x, sizes, origin = RNG.random((6, 7, 8)), (2, 5, 3)[: len(axes)], (0, -1, 1)[: len(axes)]
    for name, arguments in [
        ("convolve", [RNG.random(sizes)]),
        ("median_filter", [sizes]),
        ("rank_filter", [0, sizes]),
        ("maximum_filter", [sizes]),
        ("minimum_filter", [None, RNG.random(sizes) < 0.7]),
    ]:
        own, expected = (
            getattr(m, name)(x, *arguments, origin=origin, axes=axes) for m in (ndimage, theirs)
        )
        assert_allclose(own, expected, err_msg=name)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("maximum_filter", [3], {"mode": "sideways"}),
        ("median_filter", [3], {"mode": ["wrap", "wrap"]}),
        ("uniform_filter", [3], {"origin": 2}),
        ("correlate", [CROSS], {"origin": (0, -2)}),
        ("rank_filter", [9, 3], {}),
        ("rank_filter", [1.5, 3], {}),
        ("percentile_filter", [101, 3], {}),
        ("median_filter", [], {}),
        ("grey_erosion", [], {}),
        ("maximum_filter", [], {"footprint": np.zeros((2, 2))}),
        ("maximum_filter", [], {"footprint": [1, 0, 1]}),
        ("maximum_filter", [(3, 3, 3)], {}),
        ("maximum_filter1d", [0], {}),
        ("uniform_filter1d", [3, 2], {}),
        ("gaussian_filter", [1], {"output": np.zeros(3)}),
        ("gaussian_filter", [1], {"axes": (0, 0)}),
        ("gaussian_filter", [1], {"radius": -1}),
        ("gaussian_filter1d", [1], {"order": -1}),
        ("convolve1d", [[]], {}),
        ("convolve", [CROSS * 1j], {"output": np.zeros(X.shape)}),
        ("binary_erosion", [], {"iterations": 0.5}),
        ("binary_dilation", [], {"mask": CROSS}),
    ],
)
def test_a_refusal_is_of_scipys_kind(name, arguments, options):
    with pytest.raises((RuntimeError, ValueError, TypeError)) as expected:
        getattr(theirs, name)(X, *arguments, **options)
    with pytest.raises(expected.type, match=f"^{name}: ") as raised:
        getattr(ndimage, name)(X, *arguments, **options)
    assert isinstance(raised.value, sd.StridaError)


def test_repeating_until_nothing_changes():
    seed, mask = np.pad([[True]], ((5, 5), (6, 7))), X > 0.3
    options = {"iterations": -1, "mask": mask}
    assert_array_equal(
        ndimage.binary_dilation(seed, **options), theirs.binary_dilation(seed, **options)
    )
    with pytest.raises(sd.ArgumentError, match="never stops changing"):
        ndimage.binary_dilation([True, False], [1, 0, 1], iterations=0)


@pytest.mark.parametrize("name", FILTERS)
def test_a_saved_program_filters_alike(name, tmp_path):
    graph = sd.Graph()
    graph.output("y", FILTERS[name](graph.input("x", X.shape, sd.float64)))
    graph.compile().save(tmp_path / "p")
    assert_array_equal(sd.load(tmp_path / "p").run({"x": X})["y"], FILTERS[name](X))


def test_a_masks_opening_does_not_wrap_between_its_steps():
    mask, ones = X > 0.2, np.ones((3, 3), bool)
    for name in ("grey_opening", "grey_closing", "white_tophat", "black_tophat"):
        result = getattr(ndimage, name)(mask, structure=ones)
        assert_array_equal(result, getattr(theirs, name)(mask, footprint=ones), strict=True)


def test_what_cannot_be_traced_says_so():
    with pytest.raises(sd.TracingError, match="a rank filter has no gradient"):
        sd.grad(lambda x: sd.sum(ndimage.median_filter(x, 3)))(X)
    with pytest.raises(sd.ArgumentError, match="needs the values"):
        sd.jit(lambda x: ndimage.binary_dilation(x, iterations=0))(X)


@pytest.mark.parametrize("axes", [(2, 0), (1, 2, 0)])
@pytest.mark.parametrize("name", ["binary_erosion", "binary_dilation"])
def test_a_whole_structure_follows_the_arrays_axes(name, axes):
    x = np.random.default_rng(1).random((8, 9, 10)) < (0.95 if "erosion" in name else 0.05)
    options = {"axes": axes, "origin": (1, 0, -1)[: len(axes)]}
    structure = np.ones((3, 5, 3)[: len(axes)])
    expected = getattr(theirs, name)(x, structure, **options)
    assert_array_equal(getattr(ndimage, name)(x, structure, **options), expected)


def test_unsigned_arguments_do_not_wrap():
    one, three = np.uint8([1, 3])
    assert_allclose(
        ndimage.gaussian_filter(X, 1, radius=three), theirs.gaussian_filter(X, 1, radius=3)
    )
    assert_array_equal(
        ndimage.grey_dilation(X, three, origin=one), theirs.grey_dilation(X, 3, origin=1)
    )


@pytest.mark.parametrize("lazy", ["input", "mask"])
def test_only_one_of_input_and_mask_is_lazy(lazy):
    arrays = {"input": X > 0.8, "mask": X > 0.3}
    expected = theirs.binary_dilation(**arrays)
    arrays[lazy] = da.from_array(arrays[lazy], 5)
    assert_array_equal(ndimage.binary_dilation(**arrays), expected)


def test_weights_that_are_all_zero_leave_out_infinities():
    x = np.where(X > 0.9, np.inf, X)
    assert_array_equal(ndimage.correlate(x, np.zeros((3, 3))), np.zeros_like(X), strict=True)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("uniform_filter", {"size": None}, "size must be a number"),
        ("maximum_filter", {"size": "a"}, "size must be a number"),
        ("grey_dilation", {"size": 3, "origin": None}, "origin must be an integer"),
        ("gaussian_filter", {"sigma": np.inf}, "must be finite"),
        ("gaussian_filter", {"sigma": None}, "sigma must be a number"),
        ("gaussian_filter", {"sigma": 1, "cval": None}, "cval must be a number"),
        ("percentile_filter", {"percentile": "a", "size": 3}, "percentile must be a number"),
        ("correlate", {"weights": [[1, 2], [3]]}, "rows of equal length"),
    ],
)
def test_an_unusable_argument_is_named(name, arguments, cause):
    with pytest.raises(sd.StridaError, match=f"^{name}: .*{cause}"):
        getattr(ndimage, name)(X, **arguments)


def test_a_number_may_be_a_tensor_or_labelled():
    y = ndimage.gaussian_filter(X, sd.asarray([1, 2]), mode="constant", cval=xarray.DataArray(3))
    assert_allclose(y, theirs.gaussian_filter(X, (1, 2), mode="constant", cval=3))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16", "int32"])
def test_a_blur_leaves_flat_regions_as_they_are(dtype):
    levels = np.linspace(np.iinfo(dtype).min, np.iinfo(dtype).max, 4096).astype(dtype)
    rows = np.repeat(levels[:, None], 8, axis=1)
    for sigma in np.geomspace(0.3, 60, 25):
        assert_array_equal(ndimage.gaussian_filter1d(rows, sigma), rows, f"sigma {sigma}")
