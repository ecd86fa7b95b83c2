"""GDAL writes the inputs and reads the results."""

from pathlib import Path

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio.control import GroundControlPoint
from rasterio.enums import Resampling
from rasterio.rpc import RPC
from rasterio.transform import Affine, RPCTransformer

from tests.support.images import WINDOWS, levels_in

RNG = np.random.default_rng(0)
NORTH_UP, TURNED = Affine(30, 0, 500000, 0, -20, 4100000), Affine(8, 3, 1000, 2, -9, 7000)

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def write(bands, transform=NORTH_UP, then=lambda file: None, **options):
    count, height, width = bands.shape
    shape = {"count": count, "height": height, "width": width, "dtype": bands.dtype}
    options = {"crs": "EPSG:32633", "transform": transform} | options
    with rasterio.open("x.tif", "w", "GTiff", **shape, **options) as file:
        file.write(bands)
        then(file)


@pytest.mark.parametrize("command", WINDOWS)
@pytest.mark.parametrize("transform", [NORTH_UP, TURNED], ids=["north up", "turned"])
@pytest.mark.parametrize("kind", ["Area", "Point"])
def test_each_pixel_lies_at_its_windows_centre(strida, command, transform, kind):
    write(np.ones((1, 13, 17), "u1"), transform, lambda file: file.update_tags(AREA_OR_POINT=kind))
    strida.succeeds(f"{command} x.tif -o y.tif")
    (down, top), (across, left) = WINDOWS[command]
    with rasterio.open("x.tif") as x, rasterio.open("y.tif") as y:
        assert (y.crs, y.tags()["AREA_OR_POINT"]) == (x.crs, kind)
        for row, column in [(0, 0), (3, 2)]:
            assert_allclose(y.xy(row, column), x.xy(top + row * down, left + column * across))


@pytest.mark.parametrize("dtype", ["uint8", "int16", "float32"])
@pytest.mark.parametrize("factor", [2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"compress": "deflate", "tiled": True, "interleave": "band"}], ids=str
)
def test_values_are_gdals_average(strida, dtype, factor, options):
    x = (RNG.random((2, 36, 300)) * 200).astype(dtype)
    x[RNG.random(x.shape) < 0.4] = 250
    write(x, nodata=250, **options)
    strida.succeeds(f"downsample x.tif -o y.tif --factors {factor}")
    with rasterio.open("x.tif") as source, rasterio.open("y.tif") as result:
        ours = result.read()
        theirs = source.read(out_shape=ours.shape, resampling=Resampling.average)
        assert (result.nodata, result.compression) == (250, source.compression)
    if dtype == "float32":
        assert_allclose(ours, theirs, rtol=1e-6)
        return
    blocks = np.ma.masked_equal(x, 250).reshape(2, -1, factor, 300 // factor, factor)
    is_half = (blocks.sum((2, 4)) / blocks.count((2, 4)).clip(1) % 1 == 0.5).filled(False)
    assert_array_equal(ours, np.where(is_half, theirs - theirs % 2, theirs))


def test_band_names_scales_and_tags_are_kept_and_statistics_are_not(strida):
    def describe(file):
        file.descriptions, file.units = ('a<b> & "é"', "&amp; 高"), ("m", "K")
        file.scales, file.offsets = (0.5, 2), (-3, 0)
        file.update_tags(SOURCE="a & b")
        file.update_tags(1, STATISTICS_MAXIMUM="9")

    write(np.ones((2, 4, 4), "i2"), then=describe)
    strida.succeeds("downsample x.tif -o y.tif")
    with rasterio.open("x.tif") as x, rasterio.open("y.tif") as y:
        for name in ("descriptions", "units", "scales", "offsets"):
            assert getattr(y, name) == getattr(x, name)
        assert y.tags()["SOURCE"] == "a & b" and "STATISTICS_MAXIMUM" not in y.tags(1)
    note = strida.succeeds_or_notes("pool x.tif --op sum --window 2 -o y.tif")
    assert "cannot hold the scale and offset" in note


def test_the_missing_value_can_be_replaced_or_switched_off(strida):
    write(np.int16([[[120, -9999], [130, 0]]]), nodata=-9999)
    for flags, value, nodata in [
        ("pool --op avg --window 2", 83, -9999),
        ("pool --op adaptive-avg --output-size 1", 83, -9999),
        ("downsample --nodata 0", -3250, 0),
        ("downsample --nodata none", -2437, None),
    ]:
        strida.succeeds(f"{flags} x.tif -o y.tif")
        with rasterio.open("y.tif") as y:
            assert (y.read().item(), y.nodata) == (value, nodata)


def test_a_sum_is_never_taken_for_missing(strida):
    write(np.uint8([[[200, 55, 255, 255]]]), nodata=255)
    strida.succeeds("pool x.tif --op sum --window 1,2 -o y.tif")
    with rasterio.open("y.tif") as y:
        assert y.read(1, masked=True).tolist() == [[255, None]]


@pytest.mark.parametrize(("text", "value"), [("-3.40282e+38", np.finfo("f4").min), ("nan", np.nan)])
def test_missing_floats_as_other_programs_write_them(strida, text, value):
    tifffile.imwrite(
        "x.tif", np.float32([[1, value], [3, value]]), extratags=[(42113, "s", 0, text)]
    )
    strida.succeeds("downsample x.tif -o y.tif")
    assert tifffile.imread("y.tif").tolist() == [[2]]


def test_a_sparse_files_absent_tiles_are_missing(strida):
    x = np.full((1, 16, 32), -9999, "i2")
    x[..., :16] = 4
    write(x, nodata=-9999, sparse_ok=True, tiled=True, blockxsize=16, blockysize=16)
    strida.succeeds("downsample x.tif -o y.tif --factors 16")
    assert tifffile.imread("y.tif").tolist() == [[4, -9999]]


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_what_a_mask_hides_adds_nothing(strida, dtype):
    with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=True):
        mask = np.array([[True, False, False, False]] * 2)
        write(np.array([[[10, 99, 99, 99]] * 2], dtype), then=lambda file: file.write_mask(mask))
    strida.succeeds("downsample x.tif -o y.tif")
    with rasterio.open("y.tif") as y:
        assert y.read(1, masked=True).tolist() == [[10, None]]


def test_classes_get_modes_and_keep_their_colours(strida):
    colours = {1: (200, 0, 0, 255), 7: (0, 90, 0, 255)}
    x = np.uint8([[[1, 7, 0, 0], [7, 7, 0, 1]]])
    write(x, nodata=0, photometric="palette", then=lambda file: file.write_colormap(1, colours))
    strida.succeeds("downsample x.tif -o y.tif")
    with rasterio.open("y.tif") as y:
        assert y.read(1).tolist() == [[7, 1]] and y.colormap(1).items() >= colours.items()


def test_control_points_and_rational_polynomials_follow_the_pixels(strida):
    points = [GroundControlPoint(r, c, c * 2, r * 3) for r, c in [(0, 0), (12, 0), (3, 8)]]
    unit = np.eye(20).tolist()
    rpc = RPC(0, 1, 40, 1, unit[0], unit[2], 6, 6, 10, 1, unit[0], unit[1], 4, 4)
    write(np.ones((1, 12, 8), "u1"), None, gcps=points, rpcs=rpc)
    strida.succeeds("downsample x.tif -o y.tif --factors y=3,x=2")
    with rasterio.open("y.tif") as y, RPCTransformer(rpc) as old, RPCTransformer(y.rpcs) as new:
        assert [(p.row, p.col, p.x) for p in y.gcps[0]] == [(0, 0, 0), (4, 0, 0), (1, 4, 16)]
        row, column = old.rowcol(10.5, 40.25, op=float)
        assert_allclose(new.rowcol(10.5, 40.25, op=float), (row / 3, column / 2))


def test_a_world_file_places_a_picture(strida):
    Image.new("L", (4, 4)).save("x.png")
    Path("x.pgw").write_bytes(b"30\r\n0\r\n0\r\n-20\r\n500015\r\n4099990\r\n")
    strida.succeeds("downsample x.png -o y.tif")
    with rasterio.open("y.tif") as y:
        assert y.transform == NORTH_UP * Affine.scale(2)


def test_other_formats_say_what_they_lose(strida):
    write(np.ones((1, 4, 4), "i2"), nodata=-1)
    assert strida.succeeds_or_notes("downsample x.tif -o y.npy") == (
        "note: y.npy cannot hold the pixel size, the coordinate system or the missing value (-1)\n"
    )
    assert "coordinate system" in strida.succeeds_or_notes("downsample x.tif -o y.ome.zarr")
    assert levels_in("y.ome.zarr")[0][1:] == ([40, 60], [-4099980, 500030])


@pytest.mark.parametrize("name", ["x.tif", "x.png"])
def test_gdals_file_beside_a_raster_gives_its_place_and_missing_value(strida, name):
    Image.fromarray(np.uint8([[10, 255], [20, 255]])).save(name)
    Path(f"{name}.aux.xml").write_text(
        "<PAMDataset><SRS>EPSG:32633</SRS><GeoTransform>5e5, 30, 0, 4.1e6, 0, -20</GeoTransform>"
        '<PAMRasterBand band="1"><NoDataValue>2.55E+02</NoDataValue></PAMRasterBand></PAMDataset>'
    )
    assert "the coordinate system" in strida.succeeds_or_notes(f"downsample {name} -o y.tif")
    with rasterio.open(name) as x, rasterio.open("y.tif") as y:
        assert (y.read().item(), y.nodata) == (15, x.nodata)
        assert y.transform == x.transform * Affine.scale(2)
