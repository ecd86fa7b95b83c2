"""`strida downsample`, and `strida pyramid` with a result of its own."""

import collections
import math

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from ome_zarr_models import open_ome_zarr
from PIL import Image

import strida as sd
from strida.core.spec import Spec
from strida.volumes import jobs, streaming
from strida.volumes.description import Description
from strida.volumes.formats.tiff import planes
from strida.volumes.formats.zarr import creation
from strida.volumes.raw import RawFile
from tests.support.clusters import two_workers
from tests.support.images import levels_in, ome_of

X = np.random.default_rng(0).integers(0, 60000, (9, 37, 50), np.uint16)


@pytest.fixture(autouse=True)
def a_volume(strida):
    np.save("x.npy", X)


@pytest.mark.parametrize(
    ("flags", "factors", "method"),
    [
        ("", (2, 2, 2), "mean"),
        ("--factors 3 --method max", (3, 3, 3), "max"),
        ("--factors z=1,Y=2,x=4 --method median", (1, 2, 4), "median"),
        ("--factors 1,2,3 --method mode", (1, 2, 3), "mode"),
        ("--layout TYX", (1, 2, 2), "mean"),
        ("--layout YXC --factors z=1,y=2,x=2", (2, 2, 1), "mean"),
        ("--layout XYZ --factors x=3", (3, 1, 1), "mean"),
    ],
)
def test_factors_methods_and_layouts(strida, flags, factors, method):
    strida.succeeds(f"downsample x.npy -o y.npy {flags}")
    assert_array_equal(np.load("y.npy"), np.asarray(sd.downsample(X, factors, method)), strict=True)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("downsample x.npy -o y.npy --factors q=2", "the image's axes are ['z', 'y', 'x']"),
        ("downsample x.npy -o y.npy --factors 0", "is not like 2"),
        ("downsample x.npy -o y.npy --factors x=2,2", "is not like 2"),
        ("downsample x.npy -o y.npy --factors 2,2", "--factors has 2 numbers"),
        ("downsample x.npy -o y.npy --layout YX", "names 2 axes"),
        ("downsample x.npy -o y.npy --layout YYX", "repeats a letter"),
        ("downsample x.npy -o y.png", "a picture needs layout HW or HWC"),
        ("downsample many.npy -o y.npy", "give --layout, as in CZYX"),
        ("downsample first.npy -o y.npy", "give --layout CYX or --layout ZYX"),
        ("pyramid x.npy", "give -o OUT.ome.zarr"),
        ("pyramid x.npy -o y.tif", "must end in .zarr"),
        ("pyramid x.npy -o y.zarr --resume", "without -o"),
        ("pyramid x.npy -o y.zarr --factors 1", "no axis would shrink"),
    ],
)
def test_refusals(strida, line, cause):
    np.save("many.npy", X[None]), np.save("first.npy", X[:3])
    assert cause in strida.fails(line)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_levels_go_on_until_one_chunk_holds_one(strida, monkeypatch, version):
    monkeypatch.setattr(creation, "CHUNK_ELEMENTS", 0)
    monkeypatch.setattr(creation, "SHORTEST_SIDE", 16)
    printed = strida.succeeds(f"pyramid x.npy -o y.ome.zarr --ome-version {version} --method mode")
    x, levels = X, levels_in("y.ome.zarr")
    for n, (data, scale, shift) in enumerate(levels):
        assert_array_equal(data, x, strict=True)
        assert (scale, shift) == ([2**n] * 3, [(2**n - 1) / 2] * 3)
        x = np.asarray(sd.downsample(x, (2, 2, 2), "mode"))
    assert printed.splitlines()[-1] == f"y.ome.zarr/{len(levels) - 1}: {levels[-1][0].shape}"
    assert [zarr.open_array(f"y.ome.zarr/{n}").nchunks > 1 for n in range(len(levels))][-2:] == [
        1,
        0,
    ]
    strida.succeeds("pyramid y.ome.zarr --levels 1")
    assert_array_equal(levels_in("y.ome.zarr")[-1][0], x)


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_a_picture_becomes_a_valid_image_whose_alpha_weights_each_level(strida, version):
    Image.fromarray(np.uint8([[[255, 255, 255, 255], [0, 0, 0, 0]] * 2] * 4)).save("x.png")
    strida.succeeds(f"pyramid x.png -o y.ome.zarr --levels 1 --ome-version {version}")
    assert levels_in("y.ome.zarr")[1][0][:, 0, 0].tolist() == [255, 255, 255, 128]
    assert ome_of("y.ome.zarr")["omero"]["channels"][0]["color"] == "FF0000"
    assert open_ome_zarr(zarr.open_group("y.ome.zarr", mode="r")).ome_zarr_version == version


@pytest.mark.parametrize(
    "options", [{"rowsperstrip": 7}, {"tile": (48, 48)}, {"rowsperstrip": 300}]
)
def test_each_strip_or_tile_is_decoded_once(strida, monkeypatch, options):
    counts, decoded = collections.Counter(), planes._decoded

    def counting(page, number, file):
        counts[page.number, number] += 1
        return decoded(page, number, file)

    monkeypatch.setattr(planes, "_decoded", counting)
    monkeypatch.setattr(streaming, "PIECE_BYTES", 2000)
    tifffile.imwrite("x.tif", x := np.tile(X, (1, 8, 6)), compression="zlib", **options)
    for line in ("pyramid x.tif -o y.ome.zarr --levels 2", "downsample x.tif -o y.zarr"):
        counts.clear()
        strida.succeeds(line)
        assert set(counts.values()) == {1}
    assert_array_equal(levels_in("y.ome.zarr")[0][0], x)


@pytest.mark.parametrize("shape", [(512, 1024, 1024), (5120, 1024, 1024), (1100, 2200, 22000)])
def test_a_pyramids_blocks_do_not_grow_with_the_volume(tmp_path, shape):
    spec, description = Spec(shape, np.dtype("u2")), Description.of_roles("ZYX")
    source = RawFile(tmp_path / "x.npy", 0, *spec)
    chunks = creation.chunks_for(spec, description, source.chunks)
    sink = creation.create_array(tmp_path / "y", spec, description, {"chunks": chunks})
    transfer = streaming.Transfer.of(jobs.copy_job(spec), [source], [sink])
    assert math.prod(transfer.unit) * 2 <= creation.MOST_COMMON_BYTES


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_on_a_cluster(strida):
    tifffile.imwrite("x.tif", X, compression="zlib", photometric="miniswhite")
    with two_workers() as client:
        line = f"pyramid x.tif -o y.ome.zarr --levels 1 --scheduler {client.scheduler.address}"
        assert strida.run(line)[0] == 0
    assert_array_equal(levels_in("y.ome.zarr")[1][0], sd.downsample(~X, (2, 2, 2)))


def test_the_examples_are_in_the_help(strida):
    for command in ("downsample", "pyramid", "pool"):
        assert f"strida {command} " in strida.succeeds(f"{command} --help").split("Examples:")[1]
