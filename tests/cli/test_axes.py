"""Axes keep their meaning between `--layout`, the input, the gradient and the result."""

import json
from pathlib import Path

import h5py
import nibabel
import numpy as np
import pytest
import rasterio
import tifffile
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

import strida as sd
from tests.support.images import levels_in, ome_of, write_image

X = np.random.default_rng(0).integers(1, 250, (4, 8, 8), np.uint8)

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")


def write_map(path, bands, east=0, names=None, **options):
    count, height, width = bands.shape
    transform = rasterio.Affine(10, 0, east, 0, -10, 500)
    with rasterio.open(
        path, "w", "GTiff", width, height, count, "EPSG:32633", transform, bands.dtype, **options
    ) as file:
        file.write(bands)
        file.descriptions = names or (None,) * count


def shrunk(x, factors):
    return np.asarray(sd.downsample(x, factors))


def test_placed_planes_can_be_named_as_time(strida):
    Path("maps").mkdir()
    for n, plane in enumerate(x := X.astype("f4")):
        write_map(f"maps/m{n}.tif", plane[None], nodata=np.nan)
    strida.succeeds("downsample maps -o y.tif --layout TYX")
    assert_array_equal(tifffile.imread("y.tif"), shrunk(x, (1, 2, 2)))
    nibabel.save(nibabel.Nifti1Image(X.T, np.eye(4)), "x.nii")
    strida.succeeds("downsample x.nii -o y.nii --layout XYT")
    assert_array_equal(nibabel.load("y.nii").dataobj, shrunk(X.T, (2, 2, 1))[:, :, None])


def test_the_tiles_of_a_map_are_not_slices(strida):
    Path("maps").mkdir()
    for n, plane in enumerate(X):
        write_map(f"maps/m{n}.tif", plane[None], east=80 * n)
    assert "m1.tif has another" in strida.fails("downsample maps -o y.tif")


@pytest.mark.parametrize(
    "line",
    [
        "downsample volume.tif -o y.npy --layout NHW",
        "pyramid volume.tif -o y.zarr --layout YXC",
        "downsample map.tif -o y.tif --layout ZYX",
        "pool map.tif -o y.tif --window 2 --layout CYX",
        "pool series.nii -o y.nii --window 2 --layout TZYX",
    ],
)
def test_a_layout_that_contradicts_the_file_is_refused(strida, line):
    tifffile.imwrite("volume.tif", X, imagej=True, metadata={"axes": "ZYX"})
    write_map("map.tif", X[:3])
    nibabel.save(nibabel.Nifti1Image(X.reshape(4, 4, 4, 4), np.eye(4)), "series.nii")
    assert "does not fit the file's axes" in strida.fails(line)


@pytest.mark.parametrize("ending", ["tif", "ome.tif", "ome.zarr", "nii"])
def test_a_gradient_is_matched_by_the_names_of_its_axes(strida, ending):
    np.save("x.npy", np.random.default_rng(0).random((8, 8, 8)))
    pool = "pool x.npy --op avg --window 2 --layout XZY"
    for name in ("npy", ending):
        strida.succeeds(f"{pool} -o dy.{name}")
        strida.succeeds_or_notes(f"{pool} --grad dy.{name} -o {name}.npy")
    assert_array_equal(np.load(f"{ending}.npy"), np.load("npy.npy"))


def test_a_tiffs_pages_are_planes(strida):
    zarr.create_array("x.zarr", data=X.transpose(1, 2, 0), dimension_names=["y", "x", "band"])
    strida.succeeds("downsample x.zarr -o y.tif")
    with tifffile.TiffFile("y.tif") as file:
        assert_array_equal(file.pages[0].asarray(), shrunk(X, (1, 2, 2)).transpose(1, 2, 0))
        assert not any(file.pages[0].extrasamples)  # The fourth band is no alpha.
    nibabel.save(nibabel.Nifti1Image(X[0], np.eye(4)), "x.nii")
    strida.succeeds_or_notes("downsample x.nii -o y.tif")
    assert_array_equal(tifffile.imread("y.tif"), shrunk(X[0], (2, 2)).T)


def test_mixed_bands_lose_what_was_true_of_each(strida):
    write_map("x.tif", X[:3])
    with rasterio.open("x.tif", "r+") as file:
        file.scales = 1, 2, 3
    assert "scale and offset" in strida.succeeds_or_notes("downsample x.tif -o y.tif --factors c=2")
    with rasterio.open("y.tif") as file:
        assert ([x.name for x in file.colorinterp], file.scales) == (["gray", "undefined"], (1, 1))
    write_image("x.zarr", X[:2, None], "0.4", omero={"channels": [{"label": "a"}, {"label": "b"}]})
    strida.succeeds_or_notes("downsample x.zarr -o y.ome.zarr --factors c=2")
    assert "omero" not in ome_of("y.ome.zarr")


def test_a_mean_of_labels_is_not_marked_as_labels(strida):
    (atlas := nibabel.Nifti1Image(X, np.eye(4))).header.set_intent("label")
    nibabel.save(atlas, "x.nii")
    strida.succeeds("downsample x.nii -o y.nii --method mean")
    assert nibabel.load("y.nii").header.get_intent()[0] == "none"
    write_image("x.zarr", X, "0.5", **{"image-label": {}})
    strida.succeeds("downsample x.zarr -o y.ome.zarr --method mean")
    assert "image-label" not in ome_of("y.ome.zarr")


def test_an_alpha_of_any_name_weights_the_levels(strida):
    write_map("x.tif", X, names=tuple("RGBA"), photometric="RGB", alpha="YES")
    strida.succeeds_or_notes("pyramid x.tif -o y.ome.zarr --levels 1")
    strida.succeeds("downsample x.tif -o y.tif")
    assert_array_equal(levels_in("y.ome.zarr")[1][0], tifffile.imread("y.tif").transpose(2, 0, 1))


def test_one_image_does_not_replace_a_file_of_several(strida):
    with tifffile.TiffWriter("x.tif") as file:
        file.write(X[0]), file.write(X[1, :5])
    assert "the rest would be lost" in strida.fails("downsample x.tif/0 -o x.tif")


def test_a_world_file_that_is_left_behind_is_named(strida):
    Image.fromarray(X[0]).save("x.png")
    Path("x.pgw").write_text("2 0 0 -2 100 200")
    assert "x.pgw was not updated" in strida.succeeds_or_notes("downsample x.png -o x.png")


def test_attributes_that_are_not_finite_stay_valid_json(strida):
    with h5py.File("x.h5", "w") as file:
        file.create_dataset("x", data=X).attrs.update(limit=np.inf, gains=[1, np.nan])
    strida.succeeds("downsample x.h5 -o y.zarr")
    stored = json.loads(Path("y.zarr/zarr.json").read_text("utf-8"))["attributes"]
    assert stored == {"limit": "Infinity", "gains": [1, "NaN"]}


def test_too_few_axes(strida):
    np.save("number.npy", X[0, 0, 0]), np.save("row.npy", X[0, 0])
    assert "no axis to shrink" in strida.fails("downsample number.npy -o y.npy")
    assert "TIFF cannot hold" in strida.fails("downsample row.npy -o y.tif")


@pytest.mark.parametrize("command", ["downsample --factors 1", "pyramid"])
def test_an_infinite_missing_value_is_declared_in_zarr(strida, command):
    write_map("x.tif", np.float32([[[1, -np.inf], [3, 5]]]), nodata=-np.inf)
    strida.succeeds_or_notes(f"{command} x.tif -o y.zarr")
    strida.succeeds_or_notes("downsample y.zarr -o y.npy")
    assert np.load("y.npy").tolist() == [[3]]


@pytest.mark.parametrize("flags", ["--layout CZYX", "--layout ZTYX", "--factors c=2"])
def test_other_channels_do_not_take_the_old_names_and_ranges(strida, flags):
    metadata = {"axes": "ZCYX", "Labels": ["a", "b"] * 2, "Ranges": (0, 9, 0, 99)}
    tifffile.imwrite("x.tif", X.reshape(2, 2, 8, 8), imagej=True, metadata=metadata)
    assert "the channel names" in strida.succeeds_or_notes(f"downsample x.tif -o y.tif {flags}")
    with tifffile.TiffFile("y.tif") as file:
        assert not file.imagej_metadata.keys() & {"Labels", "Ranges"}


def plane_at(depth):
    return {"axes": "YX", "PhysicalSizeZ": 3, "Plane": {"PositionZ": [depth]}}


def test_single_planes_keep_their_depths(strida):
    with tifffile.TiffWriter("x.ome.tif") as file:
        file.write(X[0], metadata=plane_at(7)), file.write(X[1], metadata=plane_at(9))
    strida.succeeds("downsample x.ome.tif -o y.ome.tif")
    with tifffile.TiffFile("y.ome.tif") as file:
        images = [x["Pixels"] for x in tifffile.xml2dict(file.ome_metadata)["OME"]["Image"]]
    assert [(x["PhysicalSizeZ"], x["Plane"]["PositionZ"]) for x in images] == [(3, 7), (3, 9)]


def test_slices_take_the_depth_of_their_first_plane(strida):
    Path("planes").mkdir()
    for n, plane in enumerate(X):
        tifffile.imwrite(f"planes/z{n}.ome.tif", plane, metadata=plane_at(7 + 3 * n))
    strida.succeeds("downsample planes -o y.ome.zarr")
    _, scale, shift = levels_in("y.ome.zarr")[0]
    assert (scale[0], shift[0]) == (6, 8.5)


def test_a_stack_of_masks_is_not_inverted(strida):
    tifffile.imwrite("x.tif", mask := np.tile(X, (2, 1, 1)) > 200)
    strida.succeeds("downsample x.tif -o y.npy --method max")
    assert_array_equal(np.load("y.npy"), sd.downsample(mask, (2, 2, 2), "max"), strict=True)


@pytest.mark.parametrize("names", [("c", "z", "y", "x"), ("time", "level", "lat", "lon")])
def test_poolings_letters_leave_the_files_names(strida, names):
    zarr.create_array("x.zarr", data=X.reshape(2, 2, 8, 8), dimension_names=names)
    strida.succeeds("pool x.zarr -o y.zarr --window 2 --layout NCHW")
    y = zarr.open_array("y.zarr")
    assert (y.shape, y.metadata.dimension_names) == ((2, 2, 4, 4), names)


def test_a_bare_array_keeps_its_order_in_a_tiff(strida):
    np.save("x.npy", X[0])
    strida.succeeds("downsample x.npy -o y.tif --layout XY")
    assert_array_equal(tifffile.imread("y.tif"), shrunk(X[0], (2, 2)))
