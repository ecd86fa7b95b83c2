import errno
import os
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from strida.volumes.raw import RawFile

X = np.arange(24, dtype=np.float32).reshape(1, 1, 4, 6)
POOLED = np.float32([[[[7, 9, 11], [19, 21, 23]]]])


@pytest.fixture(autouse=True)
def existing_files(strida):
    np.save("x.npy", X)
    Path("y.npy").write_bytes(b"an earlier result")


@pytest.mark.parametrize("saved", [np.asfortranarray(X), X.astype(">f4")], ids=["F", "big-endian"])
def test_memory_order_and_byte_order_do_not_matter(strida, saved):
    np.save("x.npy", saved)
    strida.succeeds("pool x.npy --window 2 -o y.npy")
    assert_array_equal(np.load("y.npy"), POOLED, strict=True)


def test_upper_case_extensions(strida):
    Path("x.npy").rename("X.NPY")
    strida.succeeds("pool X.NPY --window 2 -o OUT.NPY")
    assert_array_equal(np.load("OUT.NPY"), POOLED)


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_a_pickle_is_never_loaded(strida):
    np.save("x.npy", np.array([MakesAFolder()]), allow_pickle=True)
    assert "it holds pickled objects" in strida.fails("pool x.npy --window 2 -o y.npy")
    assert not Path("unpickled").exists()


@pytest.mark.parametrize("kept", [0, 4, 40, -8])
def test_a_truncated_array_is_refused(strida, kept):
    Path("x.npy").write_bytes(Path("x.npy").read_bytes()[:kept])
    assert "cannot read x.npy" in strida.fails("pool x.npy --window 2 -o y.npy")


@pytest.mark.parametrize("dtype", ["complex64", "<U3"])
def test_an_array_of_the_wrong_type_is_refused(strida, dtype):
    np.save("x.npy", X.astype(dtype))
    assert f"x has type {dtype}" in strida.fails("pool x.npy --window 2 -o y.npy")


@pytest.mark.parametrize("name", ["[bold]a[red].npy", "b[/x].npy", ":smile:.npy"])
def test_file_names_are_not_markup(strida, name):
    assert f"cannot read {name}:" in strida.fails(f"pool {name} --window 2 -o y.npy")


def test_the_report_shows_the_name_as_typed(strida):
    assert strida.succeeds("pool x.npy --window 2 -o '[red]é y.npy'").startswith("[red]é y.npy:")


@pytest.mark.parametrize(
    ("outputs", "cause"),
    [
        ("-o y.txt", "must end in one of .npy, .ome.zarr"),
        ("-o absent/y.npy", "cannot write absent/y.npy: No such file"),
        ("-o folder.npy", "not a writable file"),
        ("-o y.npy --indices ./y.npy", "named for two results"),
        ("-o y.npy --indices absent/i.npy", "cannot write absent/i.npy"),
        ("-o y.npy --indices i.png", "cannot write i.png"),
    ],
)
def test_one_bad_destination_leaves_all_files_alone(strida, outputs, cause):
    Path("folder.npy").mkdir()
    assert cause in strida.fails(f"pool x.npy --window 2 {outputs}")


def test_a_full_disk_leaves_the_earlier_result(strida, monkeypatch):
    def write_half(store, box, block):
        store.path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(RawFile, "_write", write_half)
    assert "cannot write y.npy: No space left" in strida.fails("pool x.npy --window 2 -o y.npy")


def test_the_output_may_replace_the_input(strida):
    strida.succeeds("pool x.npy --window 2 -o x.npy")
    assert_array_equal(np.load("x.npy"), POOLED)
    assert sorted(os.listdir()) == ["x.npy", "y.npy"]


def test_links_and_permissions_survive(strida):
    Path("y.npy").chmod(0o640)
    Path("link.npy").symlink_to("y.npy")
    strida.succeeds("pool x.npy --window 2 -o link.npy")
    assert Path("link.npy").is_symlink()
    assert Path("y.npy").stat().st_mode & 0o777 == 0o640
    assert_array_equal(np.load("y.npy"), POOLED)


def test_a_new_file_has_the_usual_permissions(strida):
    strida.succeeds("pool x.npy --window 2 -o new.npy")
    assert Path("new.npy").stat().st_mode == Path("x.npy").stat().st_mode
