"""Fused loops over random shapes, strides and axes, on guarded memory."""

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.loops import across, along, fused
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, run_compiled
from tests.support.kernels import TARGETS
from tests.support.random_kernels import check_random_loop


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_loops_agree_with_numpy(target, monkeypatch):
    device, first = GuardedDevice(target), TARGETS.index(target) * 1000
    for number in draws(80, first):
        if number == first + 60:
            monkeypatch.setattr(fused, "SMALLEST_UNCACHED_BYTES", 1)
        device.choice = number
        check_random_loop(number, device)
    assert {launch.generator for launch in device.launches} == {along.generate, across.generate}


@pytest.mark.slow
def test_loops_as_neon(tmp_path):
    for number in range(5000, 5020):
        check_random_loop(number, GuardedDevice(NEON, tmp_path))


@pytest.mark.parametrize(("shape", "axis"), [((2**24,), 0), ((3, 2**22), 1), ((2**20, 5), 0)])
def test_long_sums_are_as_accurate_as_numpys(shape, axis, device):
    for x in (np.full(shape, 0.1, np.float32), np.random.default_rng(0).random(shape, np.float32)):
        exact = x.sum(axis, np.float64)
        (ours,) = run_compiled(lambda x: sd.sum(x, axis=axis), x, device=device)
        errors = [np.abs(total / exact - 1).max() for total in (ours, x.sum(axis))]
        assert errors[0] <= max(errors[1], np.finfo(np.float32).eps)


def test_a_sum_has_the_same_bits_for_any_number_of_threads():
    x = np.random.default_rng(0).normal(size=(700, 3000)).astype(np.float32)
    f = sd.jit(lambda x: sd.concat([sd.sum(x)[None], sd.sum(x, axis=0), sd.sum(x, axis=1)]))
    before, results = sd.get_num_threads(), set()
    for threads in (1, 2, 5, before):
        sd.set_num_threads(threads)
        results.add(np.asarray(f(x)).tobytes())
    assert len(results) == 1


def test_a_matrix_of_lower_rank_than_the_loop_is_read_in_its_memory_order():
    """As for a token's product with tied embeddings, which are stored transposed."""
    rng, device = np.random.default_rng(0), GuardedDevice(TARGETS[0])
    x, table = rng.random((1, 1, 64), "f4"), rng.random((300, 64), "f4")
    (y,) = run_compiled(lambda x, w: x @ w, x, table.T, device=device)
    np.testing.assert_allclose(y, x @ table.T, rtol=1e-5)
    assert [launch.generator for launch in device.launches] == [along.generate]
