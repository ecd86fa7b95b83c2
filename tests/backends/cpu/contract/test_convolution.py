import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.contract import winograd
from tests.support.convolutions import check_random_convolution, in_torch
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_same, run_compiled, step_names
from tests.support.kernels import TARGETS

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(1, 64, 28, 28)).astype("f4"), RNG.normal(size=(64, 64, 3, 3)).astype("f4")
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)


@each_target
def test_convolutions_agree_with_pytorch(target):
    for number in range(35):
        device = GuardedDevice(target, choice=number)
        check_random_convolution(number + 100 * TARGETS.index(target), device)


def test_convolutions_as_neon(tmp_path):
    for number in range(1000, 1005):
        check_random_convolution(number, GuardedDevice(NEON, tmp_path, choice=3), False)


@each_target
@pytest.mark.parametrize("shape", [(5, 3), (2, 70, 500), (2, 1, 3, 17)])
def test_products_with_a_constant_matrix(target, shape):
    x, w = RNG.normal(size=shape).astype("f4"), RNG.normal(size=(shape[-1], 83)).astype("f4")
    results = run_compiled(lambda x: x @ w + w[0], x, device=GuardedDevice(target))
    assert_same(results, [(x.astype(float) @ w + w[0]).astype("f4")])


def test_a_bias_an_activation_and_a_residual_take_no_step():
    assert (
        len(step_names(lambda x: sd.nn.relu(sd.nn.conv(x, W, W[0, :, 0, 0], padding=1) + x), X))
        == 1
    )


def uses_winograd(**options):
    graph = sd.Graph()
    graph.output("y", sd.nn.conv(graph.input("x", X.shape), W, padding=1))
    program = graph.compile(**options)
    expected = in_torch(X, W, 1, [(1, 1)] * 2, 1, 1).astype("f4")
    assert_same([program.run({"x": X})["y"]], [expected], slack=4)
    return program._dense.steps[-1].launches[-1].generator is winograd.generate


def test_winograd_has_two_switches(monkeypatch):
    assert uses_winograd() and not uses_winograd(winograd=False)
    monkeypatch.setenv("STRIDA_WINOGRAD", "0")
    assert not uses_winograd()
