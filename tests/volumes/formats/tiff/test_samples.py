"""The colour models and depths of TIFF."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageCms, ImageOps

from tests.support.images import read_image

RNG = np.random.default_rng(0)
COLOURS = np.zeros((3, 256), np.uint16)
COLOURS[[0, 1, 2], [0, 1, 2]] = 200 * 257


def test_a_palette_with_an_overview_is_averaged_by_its_colours(strida):
    indices, options = np.tile(np.uint8([[0, 2]]), (16, 8)), {"colormap": COLOURS, "metadata": None}
    with tifffile.TiffWriter("x.tif") as file:
        file.write(indices, **options)
        file.write(indices[::2, ::2], subfiletype=1, **options)
    strida.succeeds("pool x.tif --op avg --window 2 -o y.png")
    assert_array_equal(Image.open("y.png"), np.broadcast_to([100, 0, 100], (8, 8, 3)))


def test_pages_with_their_own_palettes(strida):
    for table in (COLOURS, COLOURS[::-1]):
        tifffile.imwrite(
            "x.tif", np.zeros((2, 2), "u1"), colormap=table, append=True, metadata=None
        )
    assert read_image("x.tif")[:, 0, 0].tolist() == [[200, 0, 0], [0, 0, 200]]


@pytest.mark.parametrize("dtype", ["uint8", "uint16"])
def test_inks_stay_inks_only_in_a_format_that_has_them(strida, dtype):
    full = np.iinfo(dtype).max
    tifffile.imwrite("x.tif", np.full((2, 2, 4), (full, 0, 0, 0), dtype), photometric="separated")
    for name in ("y.png", "y.tif"):
        strida.succeeds(f"downsample x.tif -o {name}")
        assert read_image(name).tolist() == [[[0, full, full]]]
    assert tifffile.imread("y.tif").tolist() == [[[full, 0, 0, 0]]]


@pytest.mark.parametrize("compression", ["raw", "tiff_lzw", "jpeg"])
def test_ycbcr_keeps_its_colour(strida, compression):
    Image.new("RGB", (16, 16), (200, 30, 30)).convert("YCbCr").save(
        "x.tif", compression=compression
    )
    assert_allclose(read_image("x.tif")[0, 0], (200, 30, 30), atol=3)


def test_lab_keeps_its_colour(strida):
    rgb = Image.fromarray(RNG.integers(40, 220, (4, 4, 3), np.uint8))
    profiles = map(ImageCms.createProfile, ("sRGB", "LAB"))
    ImageCms.profileToProfile(rgb, *profiles, outputMode="LAB").save("x.tif")
    assert_allclose(read_image("x.tif"), np.asarray(rgb), atol=6)


def test_premultiplied_alpha(strida):
    pixels = np.uint8([[[128, 128, 128, 128], [0, 0, 0, 0]]])
    tifffile.imwrite("x.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    for name in ("y.png", "y.tif"):
        strida.succeeds(f"downsample x.tif -o {name}")
        assert Image.open(name).convert("RGBA").getpixel((0, 0)) == (255, 255, 255, 64)


def test_a_fourth_band_does_not_become_alpha(strida):
    pixels = np.uint8([[[10, 10, 10, 0], [30, 30, 30, 200]]])
    tifffile.imwrite("x.tif", pixels, photometric="rgb", extrasamples=["unspecified"])
    strida.succeeds("downsample x.tif -o y.tif")
    with tifffile.TiffFile("y.tif") as file:
        assert file.pages.first.extrasamples == (0,)
        assert file.asarray().tolist() == [[[20, 20, 20, 100]]]
    assert "would take its samples for RGBA" in strida.fails("downsample x.tif -o y.png")


@pytest.mark.parametrize(
    ("bits", "photometric", "expected"),
    [
        (6, "minisblack", [0, 4, 255]),
        (6, "miniswhite", [255, 251, 0]),
        (12, "miniswhite", [4095, 4094, 0]),
    ],
)
def test_unusual_depths(strida, bits, photometric, expected):
    values = np.array([[0, 1, 2**bits - 1]], "u1" if bits < 8 else "u2")
    tifffile.imwrite("x.tif", values, bitspersample=bits, photometric=photometric)
    assert read_image("x.tif").tolist() == [expected]


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("kind", ["signed", "ycbcr"])
def test_every_orientation_is_undone(strida, orientation, kind):
    stored = RNG.integers(0, 100, (3, 5), np.uint8)
    (image := Image.fromarray(stored)).getexif()[274] = orientation
    upright, tags = np.asarray(ImageOps.exif_transpose(image)), [(274, "H", 1, orientation)]
    if kind == "signed":
        tifffile.imwrite("x.tif", -stored.astype("i1"), extratags=tags)
        assert_array_equal(read_image("x.tif"), -upright.astype("i1"), strict=True)
    else:
        grey = np.dstack([stored, *np.full((2, 3, 5), 128, "u1")])
        tifffile.imwrite("x.tif", grey, photometric="ycbcr", subsampling=(1, 1), extratags=tags)
        assert_array_equal(read_image("x.tif")[..., 0], upright)


def test_one_of_several_images_is_named_by_its_number(strida):
    tifffile.imwrite("x.tif", np.ones((2, 4, 6), "u1"))
    tifffile.imwrite("x.tif", np.full((4, 4), 7, "u2"), append=True)
    assert "from x.tif/0 to x.tif/1" in strida.fails("downsample x.tif -o y.npy")
    assert "its images are 0 to 1" in strida.fails("downsample x.tif/2 -o y.npy")
    strida.succeeds("downsample x.tif/1 -o y.npy")
    assert np.load("y.npy").tolist() == [[7, 7]] * 2


def test_signed_inks_are_only_numbers(strida):
    tifffile.imwrite("x.tif", x := np.int8([[[-100, 5, 7, -3]]]), photometric="separated")
    assert_array_equal(read_image("x.tif"), x, strict=True)
