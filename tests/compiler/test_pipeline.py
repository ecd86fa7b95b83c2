"""Whole programs: every operator and random graphs against eager calls, memory and threads."""

import random
import signal
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu import loader
from strida.core.spec import UNKNOWN
from strida.tensor.dispatch import emit
from tests.support.effort import draws
from tests.support.graphs import (
    assert_compiles_right,
    assert_same,
    run_compiled,
    run_eagerly,
    step_names,
)
from tests.support.kernels import python
from tests.support.operators import CASES
from tests.support.random_graphs import random_graph

FIXED = [
    case
    for case in CASES
    if case.inputs
    and UNKNOWN not in sd.ops.get(case.name).infer(case.specs, case.attributes)[0].shape
]


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize("name", sorted({case.name for case in FIXED}))
@pytest.mark.slow
def test_every_operator_gives_its_eager_result(name):
    for case in (case for case in FIXED if case.name == name):
        for typed in (case, case.astype("float32"), case.astype("int32"), case.astype("complex64")):

            def f(*inputs, attributes=case.attributes):
                return emit(name, inputs, attributes)

            try:
                expected = run_eagerly(f, *typed.inputs)
            except sd.StridaError:
                assert typed is not case
                continue
            assert_same(run_compiled(f, *typed.inputs), expected, f"{case} {typed.specs}")


@pytest.mark.parametrize("dtype", ["float64", "int32"])
@pytest.mark.parametrize("batch", draws(4))
def test_random_graphs_agree_eagerly_compiled_and_unoptimised(batch, dtype):
    for number in range(batch * 10, batch * 10 + 10):
        f, inputs = random_graph(random.Random(f"{number} {dtype}"), np.dtype(dtype))
        for optimize in (True, False):
            assert_compiles_right(f, *inputs, message=str(number), slack=100, optimize=optimize)


@pytest.mark.parametrize("batch", draws(3))
@pytest.mark.slow
def test_gradients_of_random_graphs_compile(batch):
    for number in range(batch * 8, batch * 8 + 8):
        f, inputs = random_graph(random.Random(number), sd.float64)
        gradient = sd.grad(lambda xs, f=f: sum(sd.sum(sd.tanh(y)) for y in f(*xs)))
        # Where tanh saturates, its derivative is what is left of 1 - 1.
        assert_compiles_right(
            lambda *xs, g=gradient: g(xs), *inputs, message=str(number), slack=1000, scale=1
        )


def test_results_are_arrays_of_their_own():
    x, stored = np.arange(6.0).reshape(2, 3), np.ones(3)
    f = sd.jit(lambda x: (x, x.T, y := x + 1, y, y[0], sd.asarray(stored)))
    arrays = [x, stored, *map(np.asarray, f(x)), *map(np.asarray, f(x))]
    for n, array in enumerate(arrays):
        assert array.flags.writeable
        assert not any(np.shares_memory(array, other) for other in arrays[:n])


def test_results_follow_the_memory_order_of_the_input():
    x = np.ones((2, 5, 6, 3), np.float32).transpose(0, 3, 1, 2)
    assert sd.jit(lambda x: sd.max_pool(x * 2, 2) + 1)(x).strides == (18, 1, 9, 3)


def test_a_host_step_runs_between_kernels_and_is_marked():
    def f(x):
        return sd.sort(x * 2) + 1

    x = np.array([3.0, 1, 2])
    assert step_names(f, x) == ["multiply", "sort (host)", "add"]
    assert sd.jit(f)(x).tolist() == [3, 5, 7]


def test_an_error_in_a_host_step_names_the_operator():
    with pytest.raises(sd.LinAlgError, match=r"^inv: Singular"):
        sd.jit(lambda x: sd.linalg.inv(x * 0))(np.ones((2, 2)))


def pools(x, count=20):
    for _ in range(count):
        x = sd.max_pool(x, 3, stride=1, padding=1)
    return x


def test_a_chain_of_pools_needs_two_tensors():
    x = np.zeros((1, 8, 64, 64), np.float32)
    assert x.nbytes <= sd.jit(pools).program(x).arena_bytes <= 2.2 * x.nbytes


def test_a_warm_run_is_one_native_call_and_allocates_only_its_result():
    x, f = np.zeros((1, 8, 256, 256), np.float32), sd.jit(pools)
    first, native_calls = f(x), []
    tracemalloc.start()
    sys.setprofile(lambda _, event, f: event == "c_call" and native_calls.append(f.__name__))
    second = f(x)
    sys.setprofile(None)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert native_calls.count("run") == 1
    assert peak < 1.05 * x.nbytes
    assert not np.shares_memory(first, second)


@pytest.mark.slow
def test_a_graph_of_ten_thousand_nodes():
    def f(x):
        for n in range(2500):
            x = sd.flip(sd.abs(x - n) * 0.5)
        return x

    def unbroken(x):
        for n in range(5000):
            x = x * 0.5 + n
        return x

    assert_compiles_right(f, np.arange(5.0))
    assert_compiles_right(unbroken, np.arange(5.0))
    assert_compiles_right(sd.grad(lambda x: sd.sum(unbroken(x))), np.arange(5.0))


def test_a_new_batch_size_or_length_compiles_no_kernel():
    weights = np.ones((64, 64), np.float32)

    @sd.jit
    def block(x):
        h = sd.tanh(x @ weights + 1)
        powers = sd.exp(h - sd.max(h, axis=-1, keepdims=True))
        h = powers / sd.sum(powers, axis=-1, keepdims=True)
        return sd.mean(sd.max_pool(h, 2, layout="NLC"), axis=1)

    block(np.ones((2, 20, 64), np.float32))
    before = len(loader._compiled)
    for batch, length in [(3, 20), (8, 33), (1, 50), (32, 128), (5, 7)]:
        block(np.ones((batch, length, 64), np.float32))
    assert len(loader._compiled) == before


def test_threads_share_one_program():
    f = sd.jit(lambda x: sd.sum(sd.sort(pools(x, 3) * 2), axis=-1))
    inputs = np.random.default_rng(0).normal(size=(8, 1, 8, 96, 96)).astype(np.float32)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(f, list(inputs) * 20))
    for result, x in zip(results, list(inputs) * 20, strict=True):
        np.testing.assert_array_equal(result, f(x))


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs interval timers")
def test_ctrl_c_leaves_a_program_usable():
    python("""
        import signal

        f = sd.jit(lambda x: sd.sort(sd.max_pool(sd.exp(x), 2)) + 1)
        x = np.random.default_rng(0).random((4, 8, 128, 128), np.float32)
        expected = np.asarray(f(x)).copy()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for turn in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 1e-5 * (turn + 1))
                while True:
                    f(x)
            except KeyboardInterrupt:
                assert np.array_equal(f(x), expected)
    """)


def test_the_debug_setting_shows_each_pass():
    shown = python("sd.jit(lambda x: sd.mean(x * 2))(np.ones(3))", STRIDA_DEBUG=2).stderr
    for part in (
        "after expand_to_primitives",
        "after fusion",
        "multiply+sum+divide",
        "after lowering",
        "ran in",
    ):
        assert part in shown
