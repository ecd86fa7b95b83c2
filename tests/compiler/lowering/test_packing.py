import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.device import CpuDevice
from tests.support.onnx_models import model_of, normal

V, W, X = normal(24, 40), normal(40, 24), normal(5, 24)


def three_products():
    text = """g (float[n,24] x) => (float[n,40] y) {
        a = MatMul(x, v)  b = MatMul(a, w)  y = MatMul(b, v)
    }"""
    return sd.onnx.load(model_of(text, v=V, w=W))


def assert_right(model, x):
    np.testing.assert_allclose(model.apply({}, {"x": x})[0], x @ V @ W @ V, atol=1e-2)


def packings(program):
    return sum(launch.packs is not None for launch in program.launches())


def test_each_constant_is_packed_once_and_all_in_one_run(monkeypatch):
    load, counts, model = CpuDevice.load, [], three_products()

    def counting(device, program):
        counts.append(packings(program))
        return load(device, program)

    monkeypatch.setattr(CpuDevice, "load", counting)
    assert_right(model, X)
    assert_right(model, X[:4])
    assert list(filter(None, counts)) == [2]


def test_an_interrupted_packing_leaves_nothing_unfilled_behind(monkeypatch):
    def interrupt(device, program):
        raise KeyboardInterrupt

    model = three_products()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(CpuDevice, "load", interrupt)
        model.apply({}, {"x": X})
    assert_right(model, X)
