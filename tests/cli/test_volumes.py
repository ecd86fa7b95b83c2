"""`strida pool` on Zarr arrays and TIFF stacks, in memory and streamed."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import strida as sd
from strida.cli import pool
from strida.functions.pooling.downsampling import Downsampling
from strida.volumes import streaming
from strida.volumes.formats.zarr.arrays import ZarrArray
from tests.support.clusters import two_workers

X = np.random.default_rng(0).integers(0, 60000, (13, 21, 30), np.uint16)


def page_by_page(name):
    for page in X:
        tifffile.imwrite(name, page, append=True)


def by_pillow(name):
    first, *others = map(Image.fromarray, X)
    first.save(name, save_all=True, append_images=others, compression="tiff_lzw")


SOURCES = {
    "f.npy": lambda name: np.save(name, np.asfortranarray(X.astype(">u2"))),
    "2.zarr": lambda name: zarr.create_array(name, data=X, chunks=(4, 5, 7), zarr_format=2),
    "é 3.ZARR": lambda name: zarr.create_array(name, data=X, chunks=(2, 4, 4), shards=(4, 8, 8)),
    "plain.TIF": lambda name: tifffile.imwrite(name, X, byteorder=">"),
    "tiles.tiff": lambda name: tifffile.imwrite(name, X, tile=(16, 16), compression="zlib"),
    "pages.tif": page_by_page,
    "pillow.tif": by_pillow,
}
READERS = {
    "y.npy": np.load,
    "y.zarr": lambda name: zarr.open_array(name)[...],
    "y.tif": tifffile.imread,
}


@pytest.fixture
def in_small_pieces(monkeypatch):
    monkeypatch.setattr(pool, "SMALLEST_STREAMED_BYTES", 0)
    monkeypatch.setattr(streaming, "PIECE_BYTES", 600)
    monkeypatch.setattr(streaming, "WINDOWS_PER_PIECE", 1)
    monkeypatch.setattr(streaming, "MOST_TASKS", 5)


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.slow
def test_each_kind_of_file_to_each_other(strida, source, streams, request):
    if streams:
        request.getfixturevalue("in_small_pieces")
    SOURCES[source](source)
    for output, read in READERS.items():
        strida.succeeds(
            f"pool '{source}' --op avg --window 3 --stride 2 --padding 1 --layout DHW -o {output}"
        )
        assert_array_equal(read(output), sd.avg_pool(X, 3, stride=2, padding=1, layout="DHW"))
        assert read(output).dtype == np.uint16
    assert len(os.listdir()) == 4


def test_indices_gradients_bins_and_pictures_are_streamed_too(strida, in_small_pieces):
    np.save("x.npy", X)
    y, indices = sd.max_pool(X, 3, stride=2, layout="DHW", return_indices=True)
    strida.succeeds("pool x.npy --window 3 --stride 2 --layout DHW -o y.npy --indices i.zarr")
    assert_array_equal(zarr.open_array("i.zarr"), indices)
    np.save("dy.npy", dy := np.float32(y))
    for op in ("median", "avg"):
        strida.succeeds(
            f"pool x.npy --op {op} --window 3 --stride 2 --layout DHW --grad dy.npy -o dx.npy"
        )
        assert_allclose(
            np.load("dx.npy"),
            getattr(sd, f"{op}_pool_grad")(X, dy, 3, stride=2, layout="DHW"),
            1e-6,
        )
    for size in (4, 3):
        strida.succeeds(f"pool x.npy --op adaptive-max --output-size {size} --layout NHW -o y.npy")
        assert_array_equal(np.load("y.npy"), sd.adaptive_max_pool(X, size, layout="NHW"))
    np.save("x.npy", X[0])
    strida.succeeds("pool x.npy --op mode --window 2 --layout HW -o y.png")
    assert_array_equal(Image.open("y.png"), sd.mode_pool(X[0], 2, layout="HW"))


def test_zarr_keeps_its_format_chunks_and_compression(strida):
    source = zarr.create_array(
        "x.zarr", data=X, chunks=(4, 5, 7), zarr_format=2, compressors={"id": "gzip", "level": 3}
    )
    source.attrs["_ARRAY_DIMENSIONS"] = ["Z", "y", "x"]
    strida.succeeds("pool x.zarr --window 1,2,2 -o y.zarr")
    y = zarr.open_array("y.zarr")
    assert y.attrs.asdict() == source.attrs.asdict()
    assert (y.metadata.zarr_format, y.chunks, y.compressors) == (
        2,
        source.chunks,
        source.compressors,
    )


def test_the_layout_comes_from_the_file_or_the_window(strida):
    tifffile.imwrite("named.tif", X, imagej=True, metadata={"axes": "ZYX"})
    zarr.create_array("named.zarr", data=X, dimension_names=["c", "y", "x"])
    tifffile.imwrite("pages.tif", X)
    for line, layout in [
        ("named.tif --window 2", "DHW"),
        ("named.zarr --window 2", "CHW"),
        ("pages.tif --window 2,2", "NHW"),
        ("pages.tif --window 2,2,2", "DHW"),
    ]:
        assert strida.succeeds(f"pool {line} -o y.tif").endswith(f" {layout}\n")
    assert strida.succeeds("pool y.tif --window 2 -o y.npy").endswith(" DHW\n")
    assert "--layout DHW or --layout NHW" in strida.fails("pool pages.tif --window 2 -o y.npy")


def test_refusals(strida, in_small_pieces):
    zarr.create_array("x.zarr", data=X, chunks=(4, 5, 7))
    zarr.open_group("group.zarr", mode="w")
    tifffile.imwrite("two.tif", X)
    tifffile.imwrite("two.tif", X[0, :5], append=True)
    with open("huge.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f8", "fortran_order": False, "shape": (2**31,) * 3}
        )
    Path("x.zarr/c/1/1/1").write_bytes(b"damaged")
    for line, message in [
        ("x.zarr -o group.zarr", "it exists, and is not a Zarr array"),
        ("x.zarr -o y.zarr", "cannot read x.zarr"),
        ("group.zarr -o y.npy", "neither a Zarr array nor an OME-Zarr image"),
        ("two.tif -o y.npy", "2 separate images"),
        ("huge.npy -o y.npy", "past the limit"),
        ("x.zarr -o y.npy --op mode --grad x.zarr", "the mode has no gradient"),
    ]:
        assert message in strida.fails(f"pool {line} --window 2 --layout DHW")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_on_a_cluster(strida, in_small_pieces):
    zarr.create_array("x.zarr", data=X, chunks=(4, 5, 7))
    with two_workers() as client:
        code, *_ = strida.run(
            f"pool x.zarr --window 2,3,3 -o y.zarr --scheduler {client.scheduler.address}"
        )
        assert (
            code == 0
            and sum(client.run(lambda dask_worker: dask_worker.state.executed_count).values()) > 1
        )
    assert_array_equal(zarr.open_array("y.zarr"), sd.max_pool(X, (2, 3, 3), layout="DHW"))


@pytest.mark.slow
def test_a_kill_leaves_the_earlier_result(strida):
    zarr.create_array("x.zarr", shape=(2000,) * 3, chunks=(50,) * 3, dtype="u1", fill_value=1)
    zarr.create_array("y.zarr", data=X)
    code, line = "from strida.cli.main import main; main()", "pool x.zarr --op sum --window 2,2,2"
    with subprocess.Popen([sys.executable, "-c", code, *line.split(), "-o", "y.zarr"]) as process:
        while not any(Path().glob(".strida-*/new y.zarr/c")):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert_array_equal(zarr.open_array("y.zarr"), X)


def test_pieces_and_tasks_do_not_grow_with_the_volume(tmp_path):
    def stream(side):
        zarr.create_array(
            path := tmp_path / str(side), shape=(side,) * 3, chunks=(64,) * 3, dtype="u2"
        )
        source = ZarrArray(path)
        job = Downsampling("avg", None, True).job(source.spec, (2, 2, 2))
        return streaming.Transfer.of(job, [source], [source])

    for each in map(stream, (640, 6400, 64000)):
        assert (
            each.tasks <= 1024
            and np.prod(each.piece) * 16 <= 2**23
            and np.prod(each.unit) * 2 <= 2**22
        )
