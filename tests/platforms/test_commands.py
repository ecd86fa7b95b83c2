"""`strida pool` and `strida pyramid`, in place, and with names that are not ASCII."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

from strida.cli import pool
from strida.cli.main import main
from strida.core.files import FileError
from strida.volumes.folders import locked
from strida.volumes.formats.zarr import ome
from tests.support.images import write_image

X = np.random.default_rng(0).integers(0, 64, (2, 4, 32, 48), np.uint8) * 4
PLANE = X[0, 0]
NAME = "données 画像"
FORMATS = {
    "npy": (np.save, np.load),
    "png": (
        lambda path, x: Image.fromarray(x).save(path),
        lambda path: np.asarray(Image.open(path)),
    ),
    "tif": (tifffile.imwrite, tifffile.imread),
    "tiff": (
        lambda path, x: tifffile.imwrite(path, x, compression="zlib", tile=(16, 16)),
        tifffile.imread,
    ),
    "zarr": (
        lambda path, x: zarr.create_array(path, data=x, chunks=(8, 8), shards=(16, 16)),
        lambda path: zarr.open_array(path)[...],
    ),
}


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    (folder := tmp_path / "Ünïcode ж").mkdir()
    monkeypatch.chdir(folder)


def status_of(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(arguments)
    return stop.value.code


def halved(x, reduce):
    return reduce(x.reshape(*x.shape[:-2], -1, 2, x.shape[-1] // 2, 2), axis=(-3, -1))


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("suffix", FORMATS)
def test_pool_in_place(suffix, streams, monkeypatch):
    if streams:
        monkeypatch.setattr(pool, "SMALLEST_STREAMED_BYTES", 0)
        monkeypatch.setattr("strida.volumes.streaming.PIECE_BYTES", 256)
    name, (write, read) = f"{NAME}.{suffix}", FORMATS[suffix]
    write(name, PLANE)
    assert status_of("pool", name, "-o", name, "--window", "2", "--layout", "HW") == 0
    assert_array_equal(read(name), halved(PLANE, np.max))
    assert len(os.listdir()) == 1


@pytest.mark.slow
def test_a_name_is_printed_to_a_pipe_whose_encoding_lacks_its_letters():
    np.save(name := f"{NAME}.npy", X)
    command = [sys.executable, "-c", "from strida.cli.main import main; main()", "pool"]
    done = subprocess.run(
        [*command, name, "-o", name, "--window", "2"],
        env=os.environ | {"PYTHONIOENCODING": "cp1252"},
        capture_output=True,
    )
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.decode("cp1252").startswith(r"données \u753b\u50cf.npy")
    assert_array_equal(np.load(name), halved(X, np.max))


@pytest.mark.parametrize("version", ["0.4", "0.5"])
def test_pyramid(version, capsys):
    write_image(name := f"{NAME}.zarr", X, version)
    command, before = ("pyramid", name, "--levels", "1", "--factors", "y=2,x=2"), os.listdir(name)
    with locked(Path(name)):
        assert status_of(*command) == 1
    assert "another run" in capsys.readouterr().err
    assert status_of(*command) == 0
    assert sorted(os.listdir(name)) == sorted([*before, "1"])
    group = zarr.open_group(name)
    assert_array_equal(group["1"][...], halved(X, np.mean))
    (multiscale,) = group.attrs.get("ome", group.attrs)["multiscales"]
    assert [level["path"] for level in multiscale["datasets"]] == ["0", "1"]


def test_brackets_in_a_name_are_no_wildcards():
    np.save("in[1].npy", X), np.save("in1.npy", 0 * X), np.save("out1.npy", X)
    command = ["pool", "in[1].npy", "--window", "2", "--layout", "NCHW", "-o", "out[1].npy"]
    subprocess.run([sys.executable, "-m", "strida", *command], check=True, capture_output=True)
    assert_array_equal(np.load("out[1].npy"), X.reshape(2, 4, 16, 2, 24, 2).max(axis=(3, 5)))
    assert_array_equal(np.load("out1.npy"), X)


def test_a_level_may_not_start_at_the_root():
    with pytest.raises(FileError, match="does not lie inside"):
        ome._inside(Path("image.zarr"), "/data/s0")
