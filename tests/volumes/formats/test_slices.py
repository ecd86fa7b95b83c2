import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

import strida as sd
from tests.support.faults import cut
from tests.support.images import levels_in

X = np.random.default_rng(0).integers(0, 60000, (12, 9, 11), np.uint16)
STRAYS = ["Thumbs.db", ".DS_Store", "._cut_3.png", "scan.log", "preview.png", "notes 2.txt"]


@pytest.fixture(params=["png", "TIF"])
def suffix(strida, request):
    os.mkdir("scan")
    for number, plane in enumerate(X, 1):  # With no leading zeros, 10 sorts before 2 as text.
        Image.fromarray(plane).save(f"scan/v2 cut_{number}.{request.param}")
    for name in STRAYS:
        Path("scan", name).write_bytes(b"not a slice")
    strida.succeeds("pyramid scan -o y.ome.zarr --levels 1")
    return request.param


def test_slices_are_a_volume_in_the_order_of_their_numbers(strida, suffix):
    (full, *_), (half, *_) = levels_in("y.ome.zarr")
    assert_array_equal(full, X)
    assert_array_equal(half, sd.downsample(X, (2, 2, 2)))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (os.unlink, "there is a gap: v2 cut_7.{} is missing"),
        (lambda name: Image.fromarray(X[0, 1:]).save(name), "its slices differ: v2 cut_7.{} has"),
        (lambda name: Image.fromarray(np.uint8(X[0])).save(name), "slices differ: v2 cut_7.{} has"),
        (cut, "its slice scan/v2 cut_7.{}"),
        (
            lambda name: shutil.copy(name, name.replace("_7", "_07")),
            "cut_7.{} have the same number",
        ),
    ],
    ids=["gap", "size", "type", "cut", "twice"],
)
def test_a_bad_slice_is_named_and_the_old_result_stays(strida, suffix, fault, cause):
    fault(f"scan/v2 cut_7.{suffix}")
    assert cause.format(suffix) in strida.fails("pyramid scan -o y.ome.zarr")


def test_two_series_are_ambiguous(strida, suffix):
    for number in range(2):
        Image.fromarray(X[0]).save(f"scan/dark{number}.png")
    assert "several series" in strida.fails("downsample scan -o y.npy")


def test_words_before_the_numbers_name_their_axes(strida):
    os.mkdir("scan")
    for z, c in np.ndindex(6, 2):
        tifffile.imwrite(f"scan/img_z{z:03}_ch{c}.tif", X[2 * z + c])
    assert strida.succeeds("downsample scan -o y.npy").endswith(" DCHW\n")
    assert_array_equal(np.load("y.npy"), sd.downsample(X.reshape(6, 2, 9, 11), (2, 1, 2, 2)))
    os.unlink("scan/img_z005_ch1.tif")
    assert "img_z005_ch1.tif is missing" in strida.fails("downsample scan -o y.npy")
