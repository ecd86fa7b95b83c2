import collections
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zarr
from numpy.testing import assert_allclose, assert_array_equal
from ome_zarr.io import parse_url
from ome_zarr.reader import Reader

import strida as sd
from strida.volumes import streaming, zarr_arrays

RNG = np.random.default_rng(0)
IMAGE, LABELS = (
    RNG.integers(0, 999, (2, 9, 37, 40), np.uint16),
    RNG.integers(0, 3, (9, 37, 40), np.uint32),
)
SCALE, SHIFT = [1, 2.0, 0.5, 0.25], [0, 10, -3, 7]
each_version = pytest.mark.parametrize("version", ["0.4", "0.5"])


PIECE_BYTES = 1500


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_BYTES", PIECE_BYTES)


def write_image(path, x, version, name="0", **more):
    group = zarr.open_group(path, mode="a", zarr_format=2 if version == "0.4" else 3)
    names, options = "czyx"[-x.ndim :], {"chunks": (1, 4, 8, 8)[-x.ndim :]}
    if version == "0.4":
        options |= {
            "compressors": {"id": "zlib", "level": 2},
            "chunk_key_encoding": {"name": "v2", "separator": "/"},
        }
    else:
        options |= {"dimension_names": list(names), "shards": (1, 4, 16, 16)[-x.ndim :]}
    group.create_array(name, data=x, **options)
    axes = [{"name": n, "type": "channel" if n == "c" else "space"} for n in names]
    transforms = [
        {"type": kind, kind: values[-x.ndim :]}
        for kind, values in (("scale", SCALE), ("translation", SHIFT))
    ]
    multiscale = {
        "axes": axes,
        "datasets": [{"path": name, "coordinateTransformations": transforms}],
    }
    if version == "0.4":
        group.attrs.update({"multiscales": [multiscale | {"version": version}], **more})
    else:
        group.attrs["ome"] = {"version": version, "multiscales": [multiscale], **more}
    group.attrs["notes"] = "kept é"


def write_with_labels(version):
    write_image("x.zarr", IMAGE, version)
    labels = zarr.open_group("x.zarr/labels", mode="a", zarr_format=2 if version == "0.4" else 3)
    listed = {"labels": ["cells"]}
    labels.attrs.update(listed if version == "0.4" else {"ome": listed | {"version": version}})
    write_image("x.zarr/labels/cells", LABELS, version, "s0", **{"image-label": {}})


def assert_pyramid(count, factors=(1, 2, 2, 2), nodata=None):
    """As the ome-zarr package reads it."""
    image, cells = (node for node in Reader(parse_url("x.zarr"))() if node.data)
    for node, x, options in (
        (image, IMAGE, {"nodata": nodata}),
        (cells, LABELS, {"method": "mode"}),
    ):
        assert len(node.data) == count + 1
        own = factors[-x.ndim :]
        centres = [
            t + s * np.arange(2**count)
            for t, s in zip(SHIFT[-x.ndim :], SCALE[-x.ndim :], strict=True)
        ]
        for level, (scale, shift) in zip(
            node.data, node.metadata["coordinateTransformations"], strict=True
        ):
            assert_array_equal(level.compute(), x, strict=True)
            for axis, places in enumerate(centres):
                assert_allclose(
                    shift["translation"][axis] + scale["scale"][axis] * np.arange(len(places)),
                    places,
                )
            x = np.asarray(sd.downsample(x, own, **options))
            centres = [np.asarray(sd.downsample(c, [f])) for c, f in zip(centres, own, strict=True)]
    assert (
        not list(Path().rglob(".strida*")) and zarr.open_group("x.zarr").attrs["notes"] == "kept é"
    )


@each_version
def test_levels_have_the_right_values_places_chunks_and_codecs(strida, version):
    write_with_labels(version)
    assert "x.zarr/labels/cells/s3: (2, 5, 5)" in strida.succeeds("pyramid x.zarr --levels 3")
    assert_pyramid(3)
    first, last = (
        zarr.open_array(f"x.zarr/{n}").metadata.to_dict() | {"shape": None} for n in (0, 3)
    )
    assert first == last


@each_version
@pytest.mark.filterwarnings("ignore:Consolidated")
def test_factors_nodata_more_levels_and_consolidated_metadata(strida, version):
    write_with_labels(version)
    zarr.consolidate_metadata("x.zarr")
    for _ in range(2):
        strida.succeeds("pyramid x.zarr --levels 1 --factors y=2,x=2 --nodata 5")
    assert_pyramid(2, (1, 1, 2, 2), nodata=5)
    assert zarr.open_consolidated("x.zarr")["labels/cells/s2"].shape == (9, 10, 10)
    assert strida.succeeds("pool x.zarr --window 2 -o y.npy").endswith("CDHW\n")


@pytest.fixture
def reads(monkeypatch):
    counts, decoded = collections.Counter(), zarr_arrays._decoded

    def counting(file, *arguments):
        if Path(file).is_relative_to(Path("x.zarr/0").resolve()):
            counts[file] += 1
        return decoded(file, *arguments)

    monkeypatch.setattr(zarr_arrays, "_decoded", counting)
    return counts


def test_level_0_is_read_once(strida, reads):
    write_image("x.zarr", IMAGE, "0.4")
    reads.clear()
    strida.succeeds("pyramid x.zarr --levels 3 --factors z=3,y=2,x=2")
    assert len(reads) == 2 * 3 * 5 * 5 and set(reads.values()) == {1}


def kill_at(target, call):
    code = f"""
import itertools, os, pathlib
from strida.cli.main import main
from strida.volumes import streaming, zarr_arrays
streaming.PIECE_BYTES = {PIECE_BYTES}
original, calls = {target}, itertools.count(1)
{target} = lambda *a: os.kill(os.getpid(), 9) if next(calls) == {call} else original(*a)
main("pyramid x.zarr --levels 2".split())
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL


def test_it_resumes_after_a_kill(strida, reads):
    write_with_labels("0.4")
    before = Path("x.zarr/.zattrs").read_bytes()
    kill_at("zarr_arrays.ZarrArray._write", 12)
    assert Path("x.zarr/.zattrs").read_bytes() == before and not Path("x.zarr/1").exists()
    assert "other options" in strida.fails("pyramid x.zarr --levels 2 --nodata 0 --resume")
    reads.clear()
    strida.succeeds("pyramid x.zarr --levels 2 --resume")
    assert 0 < len(reads) < 2 * 3 * 5 * 5
    assert "has its levels" in strida.succeeds("pyramid x.zarr --levels 2 --resume")
    assert_pyramid(2)


@pytest.mark.parametrize(
    ("target", "call"), [("zarr_arrays.ZarrArray._write", 5), ("pathlib.Path.rename", 2)]
)
def test_a_plain_second_run_gives_the_same_pyramid(strida, target, call):
    write_with_labels("0.5")
    kill_at(target, call)
    strida.succeeds("pyramid x.zarr --levels 2")
    assert_pyramid(2)


def test_refusals(strida):
    write_image("x.zarr", IMAGE, "0.5")
    zarr.open_group("plain.zarr", mode="w")
    for line, message in [
        ("plain.zarr --levels 1", "not an OME-Zarr image"),
        ("absent.zarr --levels 1", "No such file"),
        ("x.zarr --levels 0", "--levels must be from 1"),
        ("x.zarr --levels 1 --factors q=2", "the image's axes are"),
        ("x.zarr --levels 1 --factors x=0", "is not like"),
        ("x.zarr --levels 1 --nodata -1", "does not fit uint16"),
    ]:
        assert message in strida.fails(f"pyramid {line}")
    Path("x.zarr/1").mkdir()
    assert "is in the way" in strida.fails("pyramid x.zarr --levels 1")
    fcntl.flock(folder := os.open("x.zarr", os.O_RDONLY), fcntl.LOCK_EX)
    assert "another run" in strida.fails("pyramid x.zarr --levels 1")
    os.close(folder)


@each_version
@pytest.mark.filterwarnings("ignore:Consolidated")
def test_labels_catch_up_and_a_series_around_the_image_learns_of_it(strida, version):
    write_with_labels(version)
    strida.succeeds("pyramid x.zarr/labels/cells --levels 1")
    zarr.open_group(".", mode="a", zarr_format=2 if version == "0.4" else 3)
    zarr.consolidate_metadata(".")
    strida.succeeds("pyramid x.zarr --levels 2")
    assert_pyramid(2)
    assert sorted(zarr.open_consolidated(".")["x.zarr/labels/cells"]) == ["s0", "s1", "s2"]
