import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import ExifTags, Image, ImageCms

from strida.volumes.formats import pictures
from tests.support.images import read_image as read

RGBA = np.random.default_rng(0).integers(0, 256, (6, 8, 4), dtype=np.uint8)
RGB, GREY = RGBA[..., :3], RGBA[..., 0]
DEEP = RGB.astype(np.uint16) * 256 + 7
PALETTE = np.uint8([[200, 0, 0], [0, 90, 0], [10, 20, 250]])
LOSSLESS = [
    (suffix, dtype, channels)
    for suffix, form in pictures.WRITABLE.items()
    for dtype, counts in form.holds.items()
    for channels in counts
    if suffix not in (".jpg", ".jpeg") and dtype != "bool"
]
LOSSLESS += [
    (".tif", dtype, channels)
    for dtype in ("uint8", "uint16", "float32")
    for channels in range(1, 6)
]


def assert_pools_like(strida, name, pixels):
    strida.succeeds_or_notes(f"pool {name} --window 2 -o y.npy")
    height, width, *channels = pixels.shape
    expected = pixels.reshape(height // 2, 2, width // 2, 2, *channels).max(axis=(1, 3))
    assert_array_equal(np.load("y.npy"), expected, strict=True)


def palette_picture():
    image = Image.fromarray(GREY % 3)
    image.putpalette(PALETTE.tobytes())
    return image


def deep_png(pixels):
    """A 16-bit RGB file, which Pillow cannot write."""
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)),
        b"IEND",
    ]
    return png_of(chunks)


def png_of(chunks):
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


@pytest.mark.parametrize(
    ("name", "pixels"),
    [
        ("grey.png", GREY),
        ("grey.gif", GREY),
        ("grey-alpha.png", RGBA[..., :2]),
        ("rgb.png", RGB),
        ("RGB.PNG", RGB),
        ("rgb.bmp", RGB),
        ("rgb.ppm", RGB),
        ("rgba.png", RGBA),
        ("rgba.tif", RGBA),
        ("deep.png", DEEP[..., 0]),
        ("deep.pgm", DEEP[..., 0]),
        ("deep.tif", DEEP[..., 0]),
        ("heights.tif", GREY / np.float32(7)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_plain_pictures(strida, name, pixels):
    Image.fromarray(pixels).save(name)
    assert_pools_like(strida, name, pixels)


def test_a_big_endian_tiff(strida):
    tifffile.imwrite("x.tif", DEEP[..., 0], byteorder=">")
    assert_pools_like(strida, "x.tif", DEEP[..., 0])


@pytest.mark.parametrize("name", ["x.png", "x.gif", "x.bmp", "x.tif"])
def test_a_palette_is_pooled_as_its_colours(strida, name):
    palette_picture().save(name)
    assert_pools_like(strida, name, PALETTE[GREY % 3])


def test_a_transparent_palette_entry_becomes_alpha(strida):
    palette_picture().save("x.png", transparency=1)
    colours = np.column_stack([PALETTE, np.uint8([255, 0, 255])])
    assert_pools_like(strida, "x.png", colours[GREY % 3])


@pytest.mark.parametrize("name", ["x.png", "x.tif", "x.pbm"])
def test_one_bit_is_black_and_white(strida, name):
    Image.fromarray(GREY > 200).save(name)
    assert_pools_like(strida, name, (GREY > 200) * np.uint8(255))


def test_cmyk_is_not_taken_for_rgba(strida):
    Image.fromarray(RGB).convert("CMYK").save("x.tif")
    assert_pools_like(strida, "x.tif", RGB)


@pytest.mark.parametrize("name", ["x.png", "x.tif"])
@pytest.mark.parametrize("upright", [GREY, RGB, DEEP[..., 0]], ids=["grey", "rgb", "deep"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_rotated_picture_is_set_upright(strida, name, upright, orientation, turns):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(np.rot90(upright, turns)).save(name, exif=exif)
    assert_pools_like(strida, name, upright)


def test_a_phone_photo_with_a_preview_is_one_picture(strida):
    photo = Image.fromarray(RGB)
    photo.save("x.jpg", "MPO", save_all=True, append_images=[photo.reduce(2)])
    photo.save("plain.jpg")
    assert_pools_like(strida, "x.jpg", read(Path("plain.jpg")))


def test_the_content_decides_the_format(strida):
    Image.fromarray(RGB).save("x.jpg", "PNG")
    assert_pools_like(strida, "x.jpg", RGB)


@pytest.mark.parametrize("name", ["x.gif", "x.png", "x.webp", "x.tif"])
def test_several_frames_are_ambiguous(strida, name):
    Image.fromarray(RGB).save(name, save_all=True, append_images=[Image.fromarray(255 - RGB)])
    message = strida.fails(f"pool {name} --window 2 -o y.npy")
    assert "separate pictures" in message and "a volume" in message


@pytest.mark.parametrize("name", ["x.png", "x.tif", "x.ppm"])
def test_deep_colour_is_not_cut_to_8_bits(strida, name):
    Path("x.png").write_bytes(deep_png(DEEP))
    Path("x.ppm").write_bytes(b"P6 8 6 65535\n" + DEEP.astype(">u2").tobytes())
    tifffile.imwrite("x.tif", DEEP, photometric="rgb")
    assert_pools_like(strida, name, DEEP)


def test_deep_colour_is_turned_upright(strida):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    chunk, whole = b"eXIf" + exif.tobytes()[6:], deep_png(DEEP)
    framed = struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
    Path("x.png").write_bytes(whole[:33] + framed + whole[33:])
    assert_pools_like(strida, "x.png", np.rot90(DEEP, -1))


@pytest.mark.parametrize("dtype", ["int8", "uint32"])
def test_samples_do_not_change_sign(strida, dtype):
    tifffile.imwrite("x.tif", GREY.astype(dtype))
    assert_pools_like(strida, "x.tif", GREY.astype(dtype))


@pytest.mark.parametrize("name", ["x.png", "x.jpg", "x.tif", "x.webp"])
@pytest.mark.parametrize("share", [0, 0.1, 0.6])
def test_a_truncated_picture_is_refused(strida, name, share):
    Image.fromarray(RGB).resize((64, 64)).save(name)
    whole = Path(name).read_bytes()
    Path(name).write_bytes(whole[: int(len(whole) * share)])
    assert strida.fails(f"pool {name} --window 2 -o y.npy").startswith(f"error: cannot read {name}")


def test_damaged_pixels_are_named_as_the_cause(strida):
    Image.fromarray(RGB).save("x.tif", compression="tiff_lzw")
    whole = Path("x.tif").read_bytes()
    Path("x.tif").write_bytes(whole[:20] + b"\xff" * 80 + whole[100:])
    assert "x.tif: it is damaged" in strida.fails("pool x.tif --window 2 -o y.npy")


def test_layout_hwc_serves_a_grey_picture_too(strida):
    Image.fromarray(GREY).save("x.png")
    assert_pools_like(strida, "x.png --layout HWC", GREY)


def test_a_picture_has_no_other_layout(strida):
    Image.fromarray(RGB).save("x.png")
    assert "not 'CHW'" in strida.fails("pool x.png --window 2 --layout CHW -o y.png")


@pytest.mark.parametrize(("suffix", "dtype", "channels"), LOSSLESS)
def test_each_format_holds_what_it_claims(strida, suffix, dtype, channels):
    # Three rows, which an encoder could take for colours; and one transparent pixel.
    pixels = np.random.default_rng(1).integers(-70000, 70000, (3, 4, channels)).astype(dtype)
    pixels[0, 0, -1] = 0
    np.save("x.npy", pixels)
    strida.succeeds(f"pool x.npy --window 1 --layout HWC -o y{suffix}")
    assert_array_equal(read(f"y{suffix}").squeeze(), pixels.squeeze(), strict=True)


def test_a_mask_is_written_black_and_white(strida):
    np.save("x.npy", GREY > 99)
    strida.succeeds("pool x.npy --window 1 --layout HW -o y.png")
    assert_array_equal(read("y.png"), (GREY > 99) * 255)


def test_a_photo_to_a_jpeg(strida):
    Image.new("RGB", (8, 6), (200, 90, 30)).save("x.png")
    strida.succeeds("pool x.png --window 2 -o Y.JPG")
    with Image.open("Y.JPG") as result:
        assert result.format == "JPEG"
        assert_allclose(np.asarray(result), np.full((3, 4, 3), (200, 90, 30)), atol=2)


@pytest.mark.parametrize(
    ("pixels", "flags", "cause"),
    [
        (GREY, "--layout HW --op sum -o y.png", ".png cannot hold grey pixels of type uint64"),
        (GREY / 255, "--layout HW -o y.png", "grey pixels of type float64"),
        (DEEP, "--layout HWC -o y.bmp", "RGB pixels of type uint16"),
        (DEEP[..., 0], "--layout HW -o y.jpg", ".jpg cannot hold grey pixels of type uint16"),
        (RGBA, "--layout HWC -o y.jpg", ".jpg cannot hold RGBA"),
        (np.dstack([RGB, RGB]), "--layout HWC -o y.png", "6-channel"),
        (RGB, "--layout CHW -o y.png", "needs layout HW or HWC"),
    ],
    ids=["sum", "floats", "deep colour", "deep grey", "alpha", "six channels", "channels first"],
)
def test_a_result_is_never_clipped_to_fit(strida, pixels, flags, cause):
    np.save("x.npy", pixels)
    Path("y.png").write_bytes(b"an earlier result")
    assert cause in strida.fails(f"pool x.npy --window 2 {flags}")


@pytest.mark.parametrize(
    ("pixels", "options"),
    [
        (np.float32(GREY) / 7, {"byteorder": ">", "compression": "zlib"}),
        (np.int16(GREY) - 99, {"byteorder": ">", "compression": "lzw"}),
        (RGBA, {"photometric": "rgb", "extrasamples": ["unspecified"]}),
        (RGBA[..., :2], {"photometric": "minisblack", "planarconfig": "contig"}),
        (GREY, {"compression": "lerc"}),
        (DEEP, {"photometric": "rgb", "planarconfig": "separate"}),
    ],
)
def test_a_tiff_gives_its_stored_values(strida, pixels, options):
    is_planar = options.get("planarconfig") == "separate"
    tifffile.imwrite("x.tif", np.moveaxis(pixels, 2, 0) if is_planar else pixels, **options)
    tifffile.imwrite("x.tif", GREY > 9, subfiletype=4, photometric="mask", append=True)
    assert_pools_like(strida, "x.tif --layout HWC", pixels)


def test_the_mode_of_a_palette_picture_is_that_of_its_labels(strida):
    (image := Image.fromarray(np.uint8([[0, 1, 2, 2], [1, 2, 0, 2]]))).putpalette(PALETTE.tobytes())
    image.save("x.png")
    strida.succeeds("pool x.png --op mode --window 2 -o y.png")
    assert np.asarray(Image.open("y.png")).tolist() == [[1, 2]]
    assert_array_equal(read("y.png"), PALETTE[None, 1:])


@pytest.mark.parametrize("raster", [b"P5 2 1 4095\n\x00\x64\x01\x90", b"P2 2 1 4095\n100 400\n"])
def test_a_deep_pgm_gives_its_stored_values(strida, raster):
    Path("x.pgm").write_bytes(raster)
    assert read("x.pgm").tolist() == [[100, 400]]


def test_modes_keep_a_palettes_transparency(strida):
    (image := Image.fromarray(np.uint8([[0, 0, 1, 1]] * 2))).putpalette(PALETTE.tobytes())
    image.save("x.png", transparency=bytes([0, 128]))
    for name in ("y.png", "y.webp"):
        strida.succeeds_or_notes(f"downsample x.png -o {name}")
        assert read(name).tolist() == [[[200, 0, 0, 0], [0, 90, 0, 128]]]


@pytest.mark.parametrize(("bits", "row"), [(2, b"\xd0"), (4, b"\xf5"), (16, b"\xff\xff\x55\x55")])
def test_a_transparent_grey_at_any_depth(strida, bits, row):
    header, clear = struct.pack(">IIBBBBB", 2, 1, bits, 0, 0, 0, 0), struct.pack(">H", 2**bits - 1)
    chunks = [b"IHDR" + header, b"tRNS" + clear, b"IDAT" + zlib.compress(b"\0" + row), b"IEND"]
    Path("x.png").write_bytes(png_of(chunks))
    assert read("x.png").astype(np.uint8).tolist() == [[[255, 0], [85, 255]]]


@pytest.mark.parametrize("command", ["downsample --factors 2", "pool --op avg --window 2"])
def test_alpha_weights_the_colours_of_a_mean(strida, command):
    pixels = RGBA.copy()
    pixels[:2, :2, 3], pixels[2, :, 3] = 0, 0
    Image.fromarray(pixels).save("x.png")
    strida.succeeds(f"{command} x.png -o y.png")
    blocks = pixels.reshape(3, 2, 4, 2, 4).astype(float)
    weights = blocks[..., 3:] + (blocks[..., 3:].sum((1, 3), keepdims=True) == 0)
    colours = (blocks[..., :3] * weights).sum((1, 3)) / weights.sum((1, 3))
    assert_array_equal(read("y.png"), np.rint(np.dstack([colours, blocks[..., 3].mean((1, 3))])))


@pytest.mark.parametrize("name", ["y.png", "y.jpg", "y.tif", "y.webp"])
def test_the_profile_and_the_resolution_are_kept(strida, name):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(RGB).save("x.jpg", icc_profile=profile, dpi=(600, 300))
    note = strida.succeeds_or_notes(f"downsample x.jpg -o {name}")
    with Image.open(name) as result:
        assert result.info["icc_profile"] == profile
        if name == "y.webp":
            assert note == "note: y.webp cannot hold the pixel size\n"
        else:
            assert_allclose(list(map(float, result.info["dpi"])), (300, 150), rtol=1e-3)
    assert "the colour profile" in strida.succeeds_or_notes("downsample x.jpg -o y.bmp")


def test_a_palette_comes_back_from_ome_zarr(strida):
    palette_picture().save("x.png")
    strida.succeeds("pyramid x.png -o y.ome.zarr --levels 1")
    strida.succeeds("downsample y.ome.zarr -o y.png --factors 1")
    assert_array_equal(read("y.png"), PALETTE[GREY % 3])


def test_a_weighted_mean_is_not_given_the_plain_means_gradient(strida):
    Image.fromarray(RGBA).save("x.png")
    np.save("dy.npy", np.ones((3, 4, 4), np.float32))
    assert "by alpha" in strida.fails("pool x.png --op avg --window 2 --grad dy.npy -o dx.npy")
