import json
import os
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import strida as sd
from strida.checkpoints import reading
from strida.core import dtypes

WEIGHTS = {"a": np.ones(2**16, "f4"), "b": np.ones(2**16, "f4")}


def test_every_type_reads_as_safetensors_wrote_it(tmp_path):
    types = [dtypes.as_dtype(name) for name in dtypes.ALL if name != "complex128"]
    arrays = {
        f"{dtype} {shape}": np.random.default_rng(0).uniform(0, 99, shape).astype(dtype)
        for dtype in types
        for shape in [(), (0, 2), (3, 5)]
    }
    safetensors.numpy.save_file(arrays, tmp_path / "c")
    loaded = sd.load_checkpoint(tmp_path / "c")
    assert list(loaded) == sorted(arrays)
    for name, array in arrays.items():
        np.testing.assert_array_equal(np.asarray(loaded[name]), array, strict=True)


def after_first_array(monkeypatch, action):
    read_array = reading._read_array

    def read_and_act(file, entry):
        array = read_array(file, entry)
        if entry.start == 0:
            action()
        return array

    monkeypatch.setattr(reading, "_read_array", read_and_act)


def test_a_file_that_is_cut_while_it_loads_is_refused(tmp_path, monkeypatch):
    sd.save_checkpoint(path := tmp_path / "c", WEIGHTS)
    after_first_array(monkeypatch, lambda: os.truncate(path, 100))
    with pytest.raises(sd.ModelError, match="cut short while it was read"):
        sd.load_checkpoint(path)


def test_a_file_that_is_overwritten_while_it_loads_is_refused(tmp_path, monkeypatch):
    sd.save_checkpoint(path := tmp_path / "c", WEIGHTS)
    sd.save_checkpoint(newer := tmp_path / "d", {name: w * 2 for name, w in WEIGHTS.items()})
    os.utime(path, (0, 0))
    after_first_array(monkeypatch, lambda: path.write_bytes(newer.read_bytes()))
    with pytest.raises(sd.ModelError, match="changed while it was read"):
        sd.load_checkpoint(path)


def test_a_save_during_a_load_leaves_it_the_earlier_checkpoint(tmp_path, monkeypatch):
    sd.save_checkpoint(path := tmp_path / "c", WEIGHTS)
    after_first_array(monkeypatch, lambda: sd.save_checkpoint(path, {"a": 1}))
    np.testing.assert_array_equal(sd.load_checkpoint(path)["b"], WEIGHTS["b"])


def test_the_weights_are_held_once(tmp_path):
    sd.save_checkpoint(path := tmp_path / "c", w := np.ones(2**20, "f4"))
    tracemalloc.start()
    try:
        sd.load_checkpoint(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert w.nbytes <= peak < 1.2 * w.nbytes


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"shape": [2**40], "data_offsets": [0, 2**42]}, "its arrays need"),
        ({"shape": [1], "data_offsets": [0, 4]}, "need 4 bytes, and it has 8"),
        ({"shape": [1], "data_offsets": [4, 8]}, "offsets of w"),
        ({"shape": [3]}, "offsets of w"),
        ({"shape": [-1, -2]}, "w has the shape"),
        ({"shape": None}, "damaged"),
        ({"dtype": "F8_E4M3"}, "the type F8_E4M3"),
    ],
)
def test_a_header_that_does_not_describe_the_file_is_refused(fields, message, tmp_path):
    header = json.dumps({"w": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | fields})
    (tmp_path / "c").write_bytes(len(header).to_bytes(8, "little") + header.encode() + bytes(8))
    with pytest.raises(sd.ModelError, match=message):
        sd.load_checkpoint(tmp_path / "c")
