import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.numpy

import strida as sd
from strida.transforms import trees

GRID = np.arange(6, dtype="f4").reshape(2, 3)
TREE = {
    "a/b": GRID.T,
    "a": {"b": GRID[:, ::-2], 3: [np.int64(7), (), np.zeros((0, 2), "u1")]},
    "__metadata__": (GRID.astype(sd.bfloat16), GRID > 1, GRID.astype("c8")),
    "notes": ['é \\ "', None, True, 2**70, -0.1, float("inf"), {}],
}


def assert_equal(tree, expected):
    (leaves, structure), (wanted, wanted_structure) = map(trees.flatten, (tree, expected))
    assert structure == wanted_structure
    for leaf, other in zip(leaves, wanted, strict=True):
        assert type(leaf) is (sd.Tensor if trees.is_array(other) else type(other))
        np.testing.assert_array_equal(np.asarray(leaf), np.asarray(other), strict=True)


@pytest.mark.parametrize("tree", [TREE, GRID, [], 5])
def test_a_tree_comes_back_whole(tree, tmp_path):
    sd.save_checkpoint(tmp_path / "é 1", tree)
    assert_equal(sd.load_checkpoint(tmp_path / "é 1"), tree)
    assert_equal(sd.load_checkpoint(tmp_path / "é 1", like=tree), tree)


def test_format_1_still_opens():
    assert_equal(sd.load_checkpoint(Path(__file__).with_name("checkpoint_1.safetensors")), TREE)


def test_files_pass_to_and_from_other_tools(tmp_path):
    sd.save_checkpoint(path := tmp_path / "w.safetensors", {"fc.weight": GRID, "m": [GRID.T]})
    read = safetensors.numpy.load_file(path)
    assert {name: x.tolist() for name, x in read.items()} == {
        "fc.weight": GRID.tolist(),
        "m/0": GRID.T.tolist(),
    }
    safetensors.numpy.save_file({"w": GRID}, path)
    loaded = sd.load_checkpoint(path)
    assert_equal(loaded, {"w": GRID})
    loaded["w"][0] = 1  # It is the caller's own memory.


class Pair(NamedTuple):
    w: object
    step: int


def test_like_gives_its_containers_and_devices(tmp_path, device):
    sd.save_checkpoint(tmp_path / "c", {"b": Pair(GRID, 4), "a": [0.5, 0.25]})
    loaded = sd.load_checkpoint(
        tmp_path / "c", {"a": [], "b": Pair(sd.asarray(GRID * 0, device=device), 0)}
    )
    assert list(loaded) == ["a", "b"] and loaded["b"].step == 4 and loaded["a"] == [0.5, 0.25]
    assert loaded["b"].w.device is device and loaded["b"].w.tolist() == GRID.tolist()


@pytest.mark.parametrize(
    ("like", "message"),
    [
        ({"w": GRID.T}, r"tree\['w'\] is float32 \(2, 3\), but should be float32 \(3, 2\)"),
        ({"w": GRID.astype("f8")}, "but should be float64"),
        ({"v": GRID}, r"it lacks tree\['v'\]; it also has tree\['w'\]"),
        ([GRID] * 9, "and 5 more"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(like, message, tmp_path):
    sd.save_checkpoint(tmp_path / "c", {"w": GRID})
    with pytest.raises(sd.ModelError, match=f"does not fit: .*{message}"):
        sd.load_checkpoint(tmp_path / "c", like)


def test_damaged_missing_and_newer_files_are_refused(tmp_path):
    sd.save_checkpoint(path := tmp_path / "c", {"w": GRID})
    whole = path.read_bytes()
    for content, message in [
        (whole[:-1], "cut short"),
        (b"", "cut short"),
        (whole.replace(b'version":"1"', b'version":"9"'), "needs a newer strida"),
        (whole.replace(b"array", b"other"), "outline is damaged"),
    ]:
        path.write_bytes(content)
        with pytest.raises(sd.ModelError, match=message):
            sd.load_checkpoint(path)
    with pytest.raises(sd.ModelError, match="cannot be read"):
        sd.load_checkpoint(tmp_path / "absent")


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    sd.save_checkpoint(path := tmp_path / "c", TREE)
    with pytest.raises(sd.DTypeError, match="a/0 is a set"):
        sd.save_checkpoint(path, {"a": [{1}]})
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        sd.save_checkpoint(path, GRID)
    assert list(tmp_path.iterdir()) == [path]
    code = "import os, strida; os.fsync = lambda _: os.kill(os.getpid(), 9)\n"
    code += "strida.save_checkpoint('c', 1)"
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -signal.SIGKILL
    assert_equal(sd.load_checkpoint(path), TREE)
