"""The GPU schedules against NumPy, on the random problems that the CPU's are tested with."""

import random

import numpy as np
import pytest

import strida as sd
from strida.backends.gpu.codegen import calling
from strida.core import dtypes
from strida.tensor.dispatch import emit
from tests.support.convolutions import check_random_convolution, check_random_gradients
from tests.support.effort import draws
from tests.support.gpus import guarded_if_possible, run_on
from tests.support.graphs import assert_compiles_right, assert_same, run_compiled
from tests.support.problems import (
    placed,
    random_problem,
    random_sorting,
    random_unpooling,
    random_values,
)
from tests.support.random_graphs import random_graph
from tests.support.random_kernels import (
    check_random_gather,
    check_random_loop,
    check_random_product,
)


@pytest.fixture(params=["narrow", "wide"])
def numbers(request, monkeypatch):
    """Most problems get 32-bit indices, and a few the 64-bit ones of huge arrays."""
    if request.param == "wide":
        monkeypatch.setattr(calling, "LARGEST_NARROW_INDEX", 0)
        return lambda count: draws(count / 5, first=10**4)
    return lambda count: draws(count)


@pytest.mark.parametrize("backward", [False, True])
def test_pooling_agrees_with_the_reference(gpu, backward, numbers):
    gpu = guarded_if_possible(gpu)
    for number in numbers(16):
        run_on(gpu, problem := random_problem(number, backward))
        problem.check()


def test_pooling_of_whole_vectors(gpu):
    """Random sizes seldom divide evenly, as those of networks do."""
    gpu = guarded_if_possible(gpu)
    for number in draws(14):
        rng, drawn = random.Random(number), random_problem(number, backward=number % 2)
        window, stride = rng.choice([(2, 2), (3, 2), (3, 1), (5, 1), (4, 4), (1, 2), (7, 2)])
        config = sd.PoolConfig(window, stride=stride, padding=rng.choice(["same", "same_lower"]))
        pooling = drawn.attributes._replace(config=config)
        values = [random_values(rng, (2, 8, 5, 16), drawn.inputs[0].dtype)]
        if number % 2:
            values.append(
                random_values(rng, config.output_shape((2, 8, 5, 16)), drawn.inputs[1].dtype)
            )
        run_on(gpu, problem := placed(rng, drawn.operator, pooling, values))
        problem.check()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_fused_pooling_and_a_local_argmax(gpu, order):
    def f(x, scale):
        return sd.vjp(lambda x: sd.tanh(sd.max_pool(x * scale, 3, stride=2, padding=1) + scale), x)

    rng = np.random.default_rng(0)
    x, scale = (
        rng.integers(-4, 4, (2, 8, 8, 8)).astype("f4").transpose(order),
        rng.random((8, 1, 1), "f4"),
    )
    assert_compiles_right(
        lambda *xs: (y := f(*xs))[1](y[0]), x, scale, device=guarded_if_possible(gpu)
    )


def test_median_and_mode(gpu, numbers):
    gpu = guarded_if_possible(gpu)
    for number in numbers(10):
        run_on(gpu, problem := random_sorting(number, most_taps=50))
        problem.check()


def test_unpooling_and_its_gradient(gpu, numbers):
    gpu = guarded_if_possible(gpu)
    for number in numbers(5):
        run_on(gpu, problem := random_unpooling(number))
        problem.check()
        dy = random_values(random.Random(number), problem.outputs[0].shape, dtypes.FLOAT32)
        inputs = [dy, problem.inputs[1]]
        expected = sd.ops.get("max_unpool_grad").reference(inputs, problem.attributes)

        def backward(*inputs, unpooling=problem.attributes):
            return emit("max_unpool_grad", inputs, unpooling)

        assert_same(run_compiled(backward, *inputs, device=gpu), expected, slack=0)


@pytest.mark.parametrize(
    ("check", "count"),
    [
        (check_random_loop, 14),
        (check_random_gather, 5),
        (check_random_product, 6),
        (check_random_convolution, 5),
        (check_random_gradients, 5),
    ],
)
def test_array_kernels_agree_with_numpy(gpu, check, count, numbers):
    gpu = guarded_if_possible(gpu)
    for number in numbers(count):
        check(number, gpu)


def test_random_graphs(gpu):
    for number in draws(3):
        f, inputs = random_graph(random.Random(number), sd.float64)
        assert_compiles_right(f, *inputs, message=str(number), slack=100, device=gpu)


def test_a_view_that_starts_inside_a_vector(gpu):
    x = np.arange(200, dtype=np.float32)
    on_gpu = sd.asarray(x, device=guarded_if_possible(gpu))
    for start in (0, 1, 2):
        assert_same([on_gpu[start : start + 64] * 2], [x[start : start + 64] * 2])


def test_a_loop_with_more_sizes_than_parameters_can_hold(gpu):
    parts = np.arange(30.0 * 3**5).reshape(30, *[3] * 5)
    assert_compiles_right(lambda x: sum(part[:2, :2, :2, :2, :2] for part in x), parts, device=gpu)


def test_division_by_multiplying_is_exact():
    rng = random.Random(0)
    for divisor in [1, 2, 3, 7, 641, 2**30 - 1, *(rng.randrange(1, 2**30) for _ in range(300))]:
        factor, shift = (calling.size_in_table(f"n/{p}", divisor) for p in ("factor", "shift"))
        last = (2**31 - 1) // divisor * divisor
        for n in (0, divisor - 1, divisor, last - 1, last, 2**31 - 1):
            assert n * (factor % 2**32) >> shift == n // divisor


def test_a_host_view_that_is_not_aligned_is_so_on_a_gpu(gpu):
    x = sd.asarray(np.arange(64, dtype=np.uint8)[1:33].view(np.int32))
    assert x.on(gpu)._view.offset % 4 == 0
    assert_same([x.on(gpu) + 1], [np.asarray(x) + 1])


def test_each_queue_uploads_its_own_scalars(gpu, monkeypatch):
    def memory_for(queue):
        monkeypatch.setattr(gpu, "current_queue", lambda: queue)
        return gpu.from_host(np.array(1.5, np.float32)).memory

    assert memory_for("first") is memory_for("first") is not memory_for("second")
