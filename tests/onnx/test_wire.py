import io
import os
import threading

import numpy as np
import onnx
import pytest
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

import strida as sd
from strida.onnx import wire
from tests.support.onnx_models import model_of, normal

SIZE = wire.SMALLEST_DETACHED // 4
W, C, X = np.random.default_rng(0).standard_normal((3, SIZE), "f4")


def weighted():
    """With a large initializer, a large Constant node and a small initializer."""
    text = f"g (float[{SIZE}] x) => (float[{SIZE}] y) {{ a = Mul(x, w)  y = Sum(a, c, s) }}"
    model = model_of(text, w=W, s=np.zeros(1, "f4"))
    model.graph.node.insert(0, helper.make_node("Constant", [], ["c"], value=tensor_of(C)))
    return model


def tensor_of(array):
    return numpy_helper.from_array(array)


def assert_right(source):
    np.testing.assert_allclose(sd.onnx.load(source).apply({}, {"x": X})[0], X * W + C, atol=1e-6)


def rejoined(content):
    """The message after a split, with its data put back, or None if protobuf refuses it."""
    rest, detached = wire.split(io.BytesIO(content))
    if (model := parsed(rest)) is not None:
        attributes = [a.t for node in model.graph.node for a in node.attribute]
        for tensor in (*model.graph.initializer, *attributes):
            if tensor.raw_data in detached:
                tensor.raw_data = detached[tensor.raw_data].tobytes()
    return model


def parsed(content):
    try:
        return onnx.ModelProto.FromString(content)
    except DecodeError:
        return None


def test_only_large_data_is_detached():
    content = weighted().SerializeToString()
    rest, detached = wire.split(io.BytesIO(content))
    assert len(rest) < 1000
    assert [each.tobytes() for each in detached.values()] == [C.tobytes(), W.tobytes()]
    assert rejoined(content) == weighted()


def test_a_damaged_file_means_what_it_means_to_protobuf():
    content = weighted().SerializeToString()
    c, w = content.index(C.tobytes()), content.index(W.tobytes())
    for place in (*range(c), *range(c + C.nbytes, w), *range(w + W.nbytes, len(content))):
        assert rejoined(content[:place]) == parsed(content[:place])
        for bit in range(8):
            damaged = bytearray(content)
            damaged[place] ^= 1 << bit
            assert rejoined(bytes(damaged)) == parsed(bytes(damaged))


def test_data_of_the_wrong_size_is_refused():
    model = weighted()
    next(each for each in model.graph.initializer if each.name == "w").dims[0] += 1
    with pytest.raises(sd.ModelError, match="'w' is declared as float32"):
        sd.onnx.load(model)


def test_a_file_that_shrinks_while_it_is_read_is_refused():
    class Shrinking(io.BytesIO):
        def readinto(self, buffer):
            self.truncate(self.tell() + 10)
            return super().readinto(buffer)

    with pytest.raises(sd.ModelError, match="cut short"):
        wire.split(Shrinking(weighted().SerializeToString()))


def test_a_model_outlives_its_file(tmp_path):
    onnx.save(weighted(), path := tmp_path / "model.onnx")
    model = sd.onnx.load(path)
    path.write_bytes(b"")
    model.save(path)
    assert_right(path)


def test_a_large_attribute_of_another_node_is_saved(tmp_path):
    model = model_of("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    value = tensor_of(normal(SIZE))
    model.graph.node.append(helper.make_node("ConstantOfShape", ["x"], ["unused"], value=value))
    sd.onnx.load(model).save(path := tmp_path / "model.onnx")
    assert onnx.load(path).graph.node[-1].attribute[0].t.raw_data == value.raw_data


def test_a_model_may_come_through_a_pipe(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    writer = threading.Thread(target=path.write_bytes, args=[weighted().SerializeToString()])
    writer.start()
    assert_right(path)
    writer.join()
