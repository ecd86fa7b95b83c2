"""Programs with symbolic extents on a GPU."""

import random

import numpy as np
import pytest

import strida as sd
from strida.core.cache import Cache
from tests.support.dynamic import counting
from tests.support.dynamic_cases import CASES, feeds_for
from tests.support.effort import draws
from tests.support.gpus import guarded_if_possible
from tests.support.onnx_cases import assert_close
from tests.support.onnx_models import fed

EXTENTS = [
    {"n": 6, "h": 17, "w": 19, "t": 21, "p": 10},
    {"n": 7, "h": 22, "w": 20, "t": 28, "p": 13},
]
# Each takes a few seconds, so `make fuzz` is the one to try them all.
ALWAYS = ["Resize to another's size"]  # Its weights are traced too.
SHUFFLED = ALWAYS + random.Random(0).sample(sorted(CASES.keys() - ALWAYS), len(CASES) - len(ALWAYS))


@pytest.mark.parametrize("name", SHUFFLED[: len(draws(len(CASES) / 10))])
def test_one_trace_serves_a_stream(gpu, name):
    model, rng = CASES[name].model(), np.random.default_rng(0)
    stream = [feeds_for(model, each, rng) for each in EXTENTS]
    expected = [fed(sd.onnx.InferenceSession(model), arrays) for arrays in stream]
    session = sd.onnx.InferenceSession(model, device=guarded_if_possible(gpu))
    with counting() as counts:
        for arrays, wanted in zip(stream, expected, strict=True):
            assert_close(fed(session, arrays), wanted, 1e-3, 1e-4)
    assert counts["traces"] <= CASES[name].traces


def test_a_loop_whose_length_changes(gpu):
    def running_mean(xs):
        _, totals = sd.scan(lambda total, x: (total + x, total + x), xs[0] * 0, xs)
        return totals / xs.shape[0] ** 0.5

    f, gpu = sd.jit(running_mean, dynamic=True), guarded_if_possible(gpu)
    with counting() as counts:
        for shape in [(3, 5), (7, 12), (4, 9)]:
            xs = np.random.default_rng(0).random(shape, np.float32)
            result = np.array(f(sd.asarray(xs, device=gpu)))
            np.testing.assert_allclose(result, xs.cumsum(0) / len(xs) ** 0.5, rtol=1e-5)
    assert counts == {"traces": 1, "lowerings": 1}


def test_a_bad_index_is_reported_with_the_extents_of_its_call(gpu):
    f = sd.jit(lambda x, indices: x[indices], dynamic=True)
    indices = sd.asarray([1, 4], device=gpu)
    assert f(sd.arange(9, device=gpu), indices).tolist() == [1, 4]
    with pytest.raises(IndexError, match="size 3"):
        f(sd.arange(3, device=gpu), indices)


def test_a_traced_fill_need_not_move(gpu):
    f = sd.jit(lambda x: sd.full_like(x, sd.max(x)))
    assert f(sd.asarray([1, 3, 2], device=gpu)).tolist() == [3, 3, 3]


def test_a_fill_that_follows_from_the_extents_need_not_move(gpu):
    f = sd.jit(lambda x: sd.full_like(x, x.shape[0] / 2), dynamic=True)
    for length in (3, 5):
        assert f(sd.zeros(length, dtype="f4", device=gpu)).tolist() == [length / 2] * length


@pytest.fixture
def without_float64(gpu, monkeypatch):
    monkeypatch.setattr(gpu, "has_float64", False)
    monkeypatch.setattr(gpu, "_kernels", Cache(100))  # A kernel is checked when it is compiled.
    return gpu


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_real_number_from_extents_needs_no_float64(without_float64, dtype):
    def scaled(x):
        return x / x.shape[0] ** 0.5, x > x.shape[0] / 40

    f = sd.jit(scaled, dynamic=True)
    with counting() as counts:
        for shape in [(20, 9), (23, 11)]:
            x = np.random.default_rng(0).random(shape).astype(dtype)
            results = f(sd.asarray(x, device=without_float64))
            for result, wanted in zip(results, scaled(x), strict=True):
                np.testing.assert_array_equal(np.array(result), wanted)
    assert counts == {"traces": 1, "lowerings": 1}


@pytest.mark.parametrize("name", ["Range of floats", "Resize to another's size"])
def test_a_session_leaves_float64_from_extents_to_the_host(without_float64, name):
    model, rng = CASES[name].model(), np.random.default_rng(0)
    session = sd.onnx.InferenceSession(model, device=without_float64)
    for arrays in (feeds_for(model, each, rng) for each in EXTENTS):
        assert_close(fed(session, arrays), fed(sd.onnx.InferenceSession(model), arrays), 1e-3, 1e-4)


def test_a_function_leaves_float64_from_extents_to_the_host(without_float64):
    f = sd.jit(lambda x: sd.full_like(x, x.shape[0] / 2, dtype="i4"), dynamic=True)
    for length in (3, 5):
        x = sd.ones(length, dtype="f4", device=without_float64)
        assert f(x).tolist() == [length // 2] * length
