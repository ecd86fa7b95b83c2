import collections
import os
import shutil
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
from strida.volumes import publishing, streaming
from strida.volumes.folders import locked
from strida.volumes.formats.zarr.arrays import ZarrArray
from tests.support.faults import backdate, before_call, cut
from tests.support.images import SCALE, SHIFT, write_image

RNG = np.random.default_rng(0)
IMAGE, LABELS = (
    RNG.integers(0, 999, (2, 9, 37, 40), np.uint16),
    RNG.integers(0, 3, (9, 37, 40), np.uint32),
)
each_version = pytest.mark.parametrize("version", ["0.4", "0.5"])


PIECE_BYTES = 1500


@pytest.fixture(autouse=True)
def in_small_pieces(monkeypatch):
    monkeypatch.setattr(streaming, "PIECE_BYTES", PIECE_BYTES)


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
@pytest.mark.slow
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
@pytest.mark.slow
def test_factors_nodata_more_levels_and_consolidated_metadata(strida, version):
    write_with_labels(version)
    zarr.consolidate_metadata("x.zarr")
    for _ in range(2):
        strida.succeeds("pyramid x.zarr --levels 1 --factors y=2,x=2 --nodata 5")
    assert_pyramid(2, (1, 1, 2, 2), nodata=5)
    assert zarr.open_consolidated("x.zarr")["labels/cells/s2"].shape == (9, 10, 10)
    _, printed, note = strida.run("pool x.zarr --window 2 -o y.npy")
    assert printed.endswith("CDHW\n")
    assert note == "note: y.npy cannot hold the pixel size, the origin or the label images\n"


@pytest.fixture
def reads(monkeypatch):
    counts, contents = collections.Counter(), ZarrArray._contents

    def counting(array, key, box):
        if array.path == Path("x.zarr/0").resolve():
            counts[key] += 1
        return contents(array, key, box)

    monkeypatch.setattr(ZarrArray, "_contents", counting)
    return counts


def test_level_0_is_read_once(strida, reads):
    write_image("x.zarr", IMAGE, "0.4")
    reads.clear()
    strida.succeeds("pyramid x.zarr --levels 3 --factors z=3,y=2,x=2")
    assert len(reads) == 2 * 3 * 5 * 5 and set(reads.values()) == {1}


def kill_at(target, call):
    code = f"""
import itertools, os
from strida.cli.main import main
from strida.volumes import publishing, streaming
from strida.volumes.formats.zarr.arrays import ZarrArray
streaming.PIECE_BYTES = {PIECE_BYTES}
original, calls = {target}, itertools.count(1)
{target} = lambda *a: os.kill(os.getpid(), 9) if next(calls) == {call} else original(*a)
main("pyramid x.zarr --levels 2".split())
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL


@pytest.mark.slow
def test_it_resumes_after_a_kill(strida, reads):
    write_with_labels("0.4")
    before = Path("x.zarr/.zattrs").read_bytes()
    kill_at("ZarrArray._write", 12)
    assert Path("x.zarr/.zattrs").read_bytes() == before and not Path("x.zarr/1").exists()
    assert "other options" in strida.fails("pyramid x.zarr --levels 2 --nodata 0 --resume")
    reads.clear()
    strida.succeeds("pyramid x.zarr --levels 2 --resume")
    assert 0 < len(reads) < 2 * 3 * 5 * 5
    assert "has its levels" in strida.succeeds("pyramid x.zarr --levels 2 --resume")
    assert_pyramid(2)


@pytest.mark.parametrize(("target", "call"), [("ZarrArray._write", 5), ("publishing.replace", 2)])
@pytest.mark.slow
def test_a_plain_second_run_gives_the_same_pyramid(strida, target, call):
    write_with_labels("0.5")
    kill_at(target, call)
    strida.succeeds("pyramid x.zarr --levels 2")
    assert_pyramid(2)


SMALL = IMAGE[0, :8, :16, :32]
DRAFT = Path("x.zarr/.strida-pyramid")
STEPS = {
    "in the first level": (streaming.Transfer, "run_task", 2),
    "before publishing": (publishing, "publish", 1),
    "between two moves": (publishing, "_move_in", 2),
    "after the metadata": (publishing, "_consolidate", 1),
}


def stop_at(step, strida, monkeypatch):
    """An exit runs no handler that changes the image or its draft, so it stands for a kill."""
    before_call(monkeypatch, *STEPS[step], lambda: sys.exit(137))
    assert strida.run("pyramid x.zarr --levels 2")[0] == 137


def assert_levels_follow_level_0():
    group = zarr.open_group("x.zarr")
    assert len(group.attrs["multiscales"][0]["datasets"]) == 3 and not DRAFT.exists()
    for finer, coarser in ("01", "12"):
        assert_array_equal(group[coarser], sd.downsample(group[finer][...], (2, 2, 2)))


def blank_a_corner():
    zarr.open_array("x.zarr/0")[:, :, :16] = 0


@pytest.mark.parametrize("step", STEPS)
def test_resuming_after_level_0_changed_builds_from_its_new_content(strida, monkeypatch, step):
    write_image("x.zarr", SMALL, "0.4")
    stop_at(step, strida, monkeypatch)
    blank_a_corner()
    strida.succeeds("pyramid x.zarr --levels 2 --resume")
    assert_levels_follow_level_0()


@pytest.mark.parametrize(
    "damage", [cut, os.unlink, lambda path: path.write_bytes(bytes(path.stat().st_size))]
)
def test_resuming_redoes_chunks_that_a_power_cut_spoiled(strida, monkeypatch, damage):
    write_image("x.zarr", SMALL, "0.4")
    stop_at("before publishing", strida, monkeypatch)
    damage(DRAFT / "levels/1/0/0/1")
    strida.succeeds("pyramid x.zarr --levels 2 --resume")
    assert_levels_follow_level_0()


def edit_the_metadata():
    zarr.open_group("x.zarr").attrs["notes"] = "edited"


@pytest.mark.parametrize("step", ["in the first level", "before publishing"])
@pytest.mark.parametrize("part", ["", "levels/1/0"])
def test_no_level_comes_of_a_deleted_draft(strida, monkeypatch, step, part):
    write_image("x.zarr", SMALL, "0.4")
    before = Path("x.zarr/.zattrs").read_bytes()
    before_call(monkeypatch, *STEPS[step], lambda: shutil.rmtree(DRAFT / part))
    code, _, message = strida.run("pyramid x.zarr --levels 2")
    assert code == 1 and "draft" in message and "deleted" in message
    assert Path("x.zarr/.zattrs").read_bytes() == before and not Path("x.zarr/1").exists()


@pytest.mark.parametrize("fault", [blank_a_corner, edit_the_metadata])
def test_no_level_comes_of_an_image_that_changes(strida, monkeypatch, fault):
    write_image("x.zarr", SMALL, "0.4")
    backdate()
    before_call(monkeypatch, *STEPS["in the first level"], fault)
    code, _, message = strida.run("pyramid x.zarr --levels 2")
    assert code == 1 and "changed during the run" in message and not Path("x.zarr/1").exists()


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
    with locked(Path("x.zarr")):
        assert "another run" in strida.fails("pyramid x.zarr --levels 1")


@each_version
@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.slow
def test_labels_catch_up_and_a_series_around_the_image_learns_of_it(strida, version):
    write_with_labels(version)
    strida.succeeds("pyramid x.zarr/labels/cells --levels 1")
    zarr.open_group(".", mode="a", zarr_format=2 if version == "0.4" else 3)
    zarr.consolidate_metadata(".")
    strida.succeeds("pyramid x.zarr --levels 2")
    assert_pyramid(2)
    assert sorted(zarr.open_consolidated(".")["x.zarr/labels/cells"]) == ["s0", "s1", "s2"]
