import hashlib
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import strida as sd
from strida.compiler import file
from strida.tensor.dispatch import emit
from strida.transforms import trees
from tests.compiler.test_pipeline import FIXED
from tests.support.generic import normal
from tests.support.graphs import assert_same, run_eagerly

X = (np.arange(50, dtype=np.float32).reshape(1, 2, 5, 5) * 7 % 11) - 4


def model(x):
    """What the kept files hold. It has every kind of attribute, so it must never change."""
    weights = np.arange(6, dtype=np.float32).reshape(3, 2) - 2
    pooled, indices = sd.max_pool(x, 3, stride=2, padding=1, return_indices=True)
    means = sd.avg_pool(x[..., ::-1], 2, padding="same", nodata=np.nan)
    doubled = sd.while_loop(lambda v: sd.max(v) < 100, lambda v: v * 2, sd.abs(pooled) + 1)
    return {
        "product": sd.cond(sd.sum(x) > 0, sd.tanh, sd.negative, pooled @ weights / 16),
        "unpooled": sd.max_unpool(doubled, indices, 5),
        "bins": sd.astype(sd.adaptive_avg_pool(means, 2), sd.float64) * np.ones((2, 2)),
        "dx": sd.grad(lambda v: sd.sum(sd.max_pool(v, 2) ** 2))(x),
    }


def program_of_model():
    graph = sd.Graph()
    for name, value in model(graph.input("größe", X.shape)).items():
        graph.output(name, value)
    return graph.compile()


def assert_is_model(program):
    results, expected = program.run({"größe": X}), model(sd.asarray(X))
    assert list(results) == list(expected)
    assert_same(results.values(), expected.values())


@pytest.fixture
def path(tmp_path):
    program_of_model().save(tmp_path / "model.strida")
    return tmp_path / "model.strida"


def test_a_loaded_program_runs_and_saves_to_the_same_bytes(path):
    before, program = path.read_bytes(), sd.load(str(path))
    assert_is_model(program)
    program.save(path)
    assert path.read_bytes() == before


def named_model(x):
    """It has guards, and expressions of each kind: polynomials, operations on them, and reals."""
    batch, _, height, width = x.shape
    pooled = sd.max_pool(x[:, :, 1:], 3, stride=2, padding="same")
    rows = pooled.reshape(batch, -1) * (height / width) ** 0.5
    return rows + sd.arange(rows.shape[1]) + sd.grad(lambda v: v.mean())(x).sum() + x[-1, 0, 0, 0]


def test_a_file_of_each_version_opens():
    folder = Path(__file__).parent / "files"
    assert file.VERSION == 2
    assert_is_model(sd.load(folder / "version_1.strida"))
    program = sd.load(folder / "version_2.strida")
    assert program.inputs["x"].shape == ("batch", 2, "height", "width")
    for x in (normal(1, 2, 2, 1), normal(3, 2, 9, 6)):
        assert_same([program.run({"x": x})["y"]], [named_model(sd.asarray(x))])


def test_only_named_extents_need_version_2(path):
    assert path.read_bytes()[8] == 1


@pytest.mark.parametrize(
    "change",
    [
        {"extents": [["symbol", "batch", -1]]},
        {"extents": [["symbol", "n", 3], ["pow", [0], 10**9]]},
        {"extents": [["symbol", "n", 3], *(["polynomial", [1, *[n] * 60], [1]] for n in range(9))]},
        {"extents": [["symbol", "n", 3], ["__import__('os')", [0]]]},
        {"extents": []},
        {"guards": [[0, "1; 1 / 0", None, []]]},
        {"guards": [[99, 1, None, []]]},
    ],
)
def test_malformed_extents_with_a_right_checksum_are_refused(change, tmp_path):
    content = (Path(__file__).parent / "files" / "version_2.strida").read_bytes()
    start = file.HEADER.size
    stop = start + file.HEADER.unpack(content[:start])[2]
    description = json.dumps(json.loads(content[start:stop]) | change).encode()
    description += b" " * (-len(description) % file.ALIGNMENT)
    rest = description + content[stop:]
    lengths = len(description), start + len(rest)
    header = file.HEADER.pack(file.MAGIC, 2, *lengths, hashlib.sha256(rest).digest())
    (tmp_path / "saved").write_bytes(header + rest)
    with pytest.raises(sd.ModelError, match="not a valid program"):
        sd.load(tmp_path / "saved")


# For each operator, a program that the first release saved, and its inputs and results there. The
# program of a pooling operator holds its gradient too. Those whose shapes depend on data have none.
RELEASED = zipfile.Path(Path(__file__).parent / "files" / "operators_1.zip")


@pytest.mark.parametrize("name", sorted({each.stem for each in RELEASED.iterdir()}))
def test_each_operator_of_version_1_gives_its_released_results(name, tmp_path):
    (path := tmp_path / "saved").write_bytes((RELEASED / f"{name}.strida").read_bytes())
    program = sd.load(path)
    with (RELEASED / f"{name}.npz").open("rb") as file, np.load(file) as arrays:
        results = program.run({name: arrays[name] for name in program.inputs})
        for name, result in results.items():
            assert_same(parts_of(np.asarray(result)), parts_of(arrays[name]))


def parts_of(x):
    """Complex numbers need their floats' tolerance, as LAPACK's digits vary by processor."""
    return [x.real, x.imag] if x.dtype.kind == "c" else [x]


def test_every_operator_survives(tmp_path):
    def f():
        return [emit(c.name, list(map(graph.constant, c.inputs)), c.attributes) for c in FIXED]

    graph = sd.Graph()
    for n, value in enumerate(trees.flatten(f())[0]):
        graph.output(str(n), value)
    graph.compile().save(tmp_path / "all")
    expected = run_eagerly(lambda: [emit(c.name, c.inputs, c.attributes) for c in FIXED])
    assert_same(sd.load(tmp_path / "all").run({}).values(), expected)


def test_a_file_that_is_cut_anywhere_is_refused(path):
    whole = path.read_bytes()
    for length in [*range(1, 80), *range(80, len(whole), 97), len(whole) - 1]:
        path.write_bytes(whole[:length])
        with pytest.raises(sd.ModelError, match="cut short"):
            sd.load(path)


def test_a_file_that_is_altered_anywhere_is_refused(path):
    whole = path.read_bytes()
    for position in [*range(80), *range(80, len(whole), 61), len(whole)]:
        changed = bytearray(whole + b"\0" * (position == len(whole)))
        changed[position] ^= 1
        path.write_bytes(changed)
        with pytest.raises(sd.ModelError, match=r"altered|cut short|not a saved|newer"):
            sd.load(path)


def test_a_newer_file_says_to_upgrade(path):
    content = bytearray(path.read_bytes())
    content[8] = file.VERSION + 1
    path.write_bytes(content)
    with pytest.raises(sd.ModelError, match=f"format version {file.VERSION + 1}.*upgrade"):
        sd.load(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b'"tanh"', b'"tanz"'), (b"[1, 2, 5, 5]", b"[1, 2, 5, 9]"), (b'"offset": 0', b'"offset":[]')],
)
def test_a_wrong_graph_with_a_right_checksum_is_refused(path, old, new):
    header, body = path.read_bytes()[:32], path.read_bytes()[64:].replace(old, new, 1)
    path.write_bytes(header + hashlib.sha256(body).digest() + body)
    with pytest.raises(sd.ModelError, match=r"cannot be built|not a valid program"):
        sd.load(path)


def test_missing_and_foreign_files(tmp_path):
    np.save(tmp_path / "x.npy", X)
    with pytest.raises(sd.ModelError, match=r"x\.npy is not a saved strida program"):
        sd.load(tmp_path / "x.npy")
    with pytest.raises(sd.ModelError, match=r"cannot read .*absent: No such file"):
        sd.load(tmp_path / "absent")


def test_a_failed_save_leaves_the_old_file(path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(sd.ModelError, match="No space left"):
        sd.jit(sd.exp).program(X).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_is_model(sd.load(path))
