"""`strida pool`, while something else changes its input, its draft or the disk."""

import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

from strida.cli import pool
from strida.volumes import drafts, streaming
from tests.support.faults import backdate, before_call, cut, room_for

X = np.random.default_rng(2).integers(1, 60000, (8, 8, 12), np.uint16)
POOL = "--window 2 --layout DHW"


@pytest.fixture(autouse=True)
def inputs_and_old_results(strida, monkeypatch):
    monkeypatch.setattr(pool, "SMALLEST_STREAMED_BYTES", 0)
    monkeypatch.setattr(streaming, "PIECE_BYTES", 50)
    np.save("x.npy", X)
    tifffile.imwrite("x.tif", X, compression="zlib")
    zarr.create_array("x.zarr", data=X, chunks=(2, 4, 6))
    zarr.create_array("shards.zarr", data=X, chunks=(2, 4, 6), shards=(2, 8, 12))
    zarr.create_array("y.zarr", data=X)
    for name in ("y.npy", "y.tif"):
        Path(name).write_bytes(b"an earlier result")
    backdate()


def assert_results_are_old():
    assert Path("y.npy").read_bytes() == Path("y.tif").read_bytes() == b"an earlier result"
    assert_array_equal(zarr.open_array("y.zarr"), X)
    assert not list(Path().glob("*.strida-*"))


def failure(strida, line):
    code, out, err = strida.run(f"pool {line} {POOL}")
    assert (code, out) == (1, "")
    assert_results_are_old()
    return err


def before_second_task(monkeypatch, fault):
    before_call(monkeypatch, streaming.Transfer, "run_task", 2, fault)


def replace_by_rename(name):
    np.save("other.npy", X + 1)
    os.replace("other.npy", name)


def overwrite_first_chunks(name):
    zarr.open_array(name)[:2] = 7


CHANGED, GONE = "it changed during the run", "it was moved or deleted during the run"


@pytest.mark.parametrize(
    ("name", "fault", "cause"),
    [
        ("x.npy", cut, CHANGED),
        ("x.npy", lambda name: np.save(name, X + 1), CHANGED),
        ("x.npy", replace_by_rename, CHANGED),
        ("x.npy", os.unlink, GONE),
        ("x.tif", cut, CHANGED),
        ("x.zarr", lambda name: os.rename(name, "elsewhere"), GONE),
        ("x.zarr", lambda name: shutil.rmtree(f"{name}/c"), CHANGED),
        ("x.zarr", lambda name: os.unlink(f"{name}/c/3/1/1"), CHANGED),
        ("x.zarr", overwrite_first_chunks, CHANGED),
        ("shards.zarr", shutil.rmtree, GONE),
        ("shards.zarr", overwrite_first_chunks, CHANGED),
    ],
)
def test_an_input_that_changes(strida, monkeypatch, name, fault, cause):
    before_second_task(monkeypatch, lambda: fault(name))
    assert f"cannot read {name}: {cause}" in failure(strida, f"{name} -o y.npy")


def test_an_input_that_changes_before_it_is_read_whole(strida, monkeypatch):
    monkeypatch.setattr(pool, "SMALLEST_STREAMED_BYTES", 2**20)
    before_call(monkeypatch, pool, "_in_memory", 1, lambda: np.save("x.npy", X + 1))
    assert CHANGED in failure(strida, "x.npy -o y.npy")


def delete_drafts(pattern=""):
    (path,) = Path().glob(f".strida-*/{pattern}")
    shutil.rmtree(path)


@pytest.mark.parametrize("output", ["y.npy", "y.tif", "y.zarr"])
@pytest.mark.parametrize("is_complete", [False, True])
def test_a_deleted_draft(strida, monkeypatch, output, is_complete):
    if is_complete:
        before_call(monkeypatch, drafts, "publish", 1, delete_drafts)
    else:
        before_second_task(monkeypatch, delete_drafts)
    assert f"cannot write {output}: its draft was deleted" in failure(strida, f"x.zarr -o {output}")


@pytest.mark.parametrize("name", ["x.zarr", "shards.zarr"])
def test_a_draft_that_loses_only_its_chunks(strida, monkeypatch, name):
    before_second_task(monkeypatch, lambda: delete_drafts("*/c"))
    assert "its draft was deleted" in failure(strida, f"{name} -o y.zarr")


def refuse():
    raise OSError(errno.EIO, os.strerror(errno.EIO))


@pytest.mark.parametrize("number", [1, 2, 3])
def test_two_results_move_into_place_together_or_not_at_all(strida, monkeypatch, number):
    before_call(monkeypatch, Path, "replace", number, refuse)
    assert "Input/output error" in failure(strida, "x.npy -o y.npy --indices y.tif")


def test_a_kill_between_two_moves_leaves_the_old_array_outside_the_draft(strida, monkeypatch):
    def look():
        (old,) = Path().glob("old.strida-*.zarr")
        seen.append(zarr.open_array(old)[...])

    seen = []
    before_call(
        monkeypatch,
        drafts,
        "publish",
        1,
        lambda: before_call(monkeypatch, Path, "replace", 2, look),
    )
    strida.succeeds(f"pool x.npy {POOL} -o y.zarr")
    assert_array_equal(seen, [X])
    assert not list(Path().glob("*.strida-*"))


@pytest.mark.parametrize("output", ["y.npy", "y.tif", "y.zarr", "y.png", "y.bmp"])
def test_a_full_disk(strida, output):
    picture = Image.fromarray(np.random.default_rng(3).integers(0, 255, (64, 64), np.uint8))
    picture.putpalette(range(255))
    picture.save("x.png")
    strida.succeeds_or_notes(line := f"pool x.png --op mode --window 1 -o {output}")
    size = os.path.getsize("y.zarr/c/0/0" if output == "y.zarr" else output)
    with room_for(size - 1):
        assert f"cannot write {output}: File too large" in strida.fails(line)
