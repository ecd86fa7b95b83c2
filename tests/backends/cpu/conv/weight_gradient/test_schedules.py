import numpy as np
import pytest

import strida as sd
from tests.support.convolutions import check_random_gradients
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, run_compiled
from tests.support.kernels import TARGETS


def weight_gradient(x, dy):
    w = sd.zeros((dy.shape[1], x.shape[1], 3, 3), dtype=x.dtype)
    return sd.vjp(lambda w: sd.nn.conv(x, w, padding=1), w)[1](dy)[0]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_gradients_agree_with_pytorch(target):
    for number in draws(20):
        device = GuardedDevice(target, choice=number)
        check_random_gradients(number + 100 * TARGETS.index(target), device)


@pytest.mark.slow
def test_gradients_as_neon(tmp_path):
    for number in range(1000, 1005):
        check_random_gradients(number, GuardedDevice(NEON, tmp_path, choice=3))


def test_the_bits_do_not_depend_on_the_threads():
    x, dy = np.random.default_rng(0).normal(size=(2, 8, 32, 40, 40)).astype("f4")
    results = []
    for threads in (1, 3):
        with sd.device("cpu").using_threads(threads):
            results += run_compiled(weight_gradient, x, dy)
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("winograd", [True, False])
def test_a_nan_reaches_only_the_taps_that_meet_it(winograd):
    x, dy = np.ones((2, 4, 64, 32, 32), "f4")
    x[0, 0, 0, 0] = np.nan
    graph = sd.Graph()
    graph.output("dw", weight_gradient(graph.input("x", x.shape), graph.input("dy", dy.shape)))
    dw = graph.compile(winograd=winograd).run({"x": x, "dy": dy})["dw"]
    assert np.isnan(np.asarray(dw)[0, 0]).sum() == 4
