import math
import os
import random
import signal
import subprocess
import sys

import dask.array as da
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import strida as sd
from strida.core import dtypes
from strida.tensor.dispatch import emit
from tests.support.clusters import two_workers
from tests.support.graphs import assert_same
from tests.support.problems import random_problem, random_sorting

X = np.random.default_rng(0).normal(size=(2, 3, 40, 50)).astype("f4")


def chunked(rng, x):
    """Uneven chunks, of which some are empty or shorter than a window."""
    cuts = [
        sorted(rng.randint(0, size) for _ in range(rng.randint(0, 4 if size > 3 else 1)))
        for size in x.shape
    ]
    chunks = [
        tuple(np.diff([0, *each, size]).tolist()) for each, size in zip(cuts, x.shape, strict=True)
    ]
    return da.from_array(np.array(x), chunks)


def check_random_problem(number):
    rng = random.Random(number)
    problem = random_sorting(number) if number % 4 == 0 else random_problem(number, number % 4 == 1)
    name, pooling, inputs = problem.operator, problem.attributes, problem.inputs
    if name.startswith("adaptive") or inputs[0].size > 50_000:
        return
    lazy = [chunked(rng, x) if n == 0 or rng.random() < 0.7 else x for n, x in enumerate(inputs)]
    results, expected = (
        y if type(y := emit(name, xs, pooling)) is tuple else (y,) for xs in (lazy, inputs)
    )
    computed = da.compute(*results)
    assert [(y.shape, y.dtype) for y in results] == [(y.shape, y.dtype) for y in computed]
    adds_floats = dtypes.is_float(results[0].dtype) and (
        name.endswith("grad") or not (pooling.selects or pooling.sorts)
    )
    assert_same(computed, expected, repr(problem), slack=int(adds_floats))


@pytest.mark.parametrize("first", range(0, 80, 20))
@pytest.mark.slow
def test_any_chunking_gives_the_same_results(first, monkeypatch):
    if first % 40:
        monkeypatch.setattr("strida.chunked.lazy.SMALLEST_CHUNK_WITH_HALOS", 0)
    for number in range(first, first + 20):
        check_random_problem(number)


@pytest.mark.slow
def test_a_cluster_gives_them_too_and_survives_a_killed_worker(tmp_path):
    def killing_once(block, block_id=None):
        if block_id == (1, 0, 2, 2) and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    with two_workers():
        for number in range(100, 116):
            check_random_problem(number)
        x = da.from_array(X, (1, 3, 9, 11)).map_blocks(killing_once, meta=X)
        y = sd.max_pool(x, 5, stride=2, padding=2).compute()
    assert (tmp_path / "killed").exists()
    assert_array_equal(y, sd.max_pool(X, 5, stride=2, padding=2))


def test_nothing_is_computed_until_asked_and_then_only_what_is_needed():
    seen = []

    def noting(block, block_id=None):
        seen.append(block_id)
        return block

    y = sd.avg_pool(
        da.from_array(X[0, 0], 10).map_blocks(noting, meta=X[0, 0]), 3, stride=1, layout="HW"
    )
    assert not seen and y.chunks == ((10, 10, 10, 8), (10, 10, 10, 10, 8))
    y[:5, :5].compute()
    assert sorted(seen) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_the_gradient_of_an_average_takes_a_shape_and_that_of_a_median_is_lazy():
    dy = X[..., :19, :24]
    for gradient, x in (
        (sd.avg_pool_grad, X.shape),
        (sd.median_pool_grad, X),
        (sd.median_pool_grad, da.from_array(X, 17)),
    ):
        dx = gradient(x, da.from_array(dy, 7), 3, stride=2)
        assert_same([dx.compute()], [gradient(X, dy, 3, stride=2)])


def test_windows_that_tile_the_chunks_add_no_tasks_of_their_own():
    y = sd.downsample(da.zeros((6400,) * 3, chunks=64, dtype="u1"), (2, 2, 2))
    assert math.prod(y.numblocks) == 10**6
    assert not any(layer.is_materialized() for layer in y.dask.layers.values())


@pytest.mark.slow
def test_blocks_start_no_threads_of_stridas():
    code = """
import os, dask.array as da, strida as sd
sd.set_num_threads(4)
y = sd.max_pool(da.ones((2000, 2000), chunks=1000), 2, layout="HW")
before = os.listdir("/proc/self/task")
y.compute(scheduler="synchronous")
assert os.listdir("/proc/self/task") == before
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def test_refusals_come_at_once():
    x = da.from_array(X, 10)
    for call, message in [
        (lambda: sd.max_pool(x, 41), "max_pool: .*no window fits"),
        (lambda: sd.max_pool(x[x[:, 0, 0, 0] > 0], 2), "compute_chunk_sizes"),
        (lambda: sd.max_pool_grad(x, x, 2), "dy has shape"),
    ]:
        with pytest.raises(sd.ShapeError, match=message):
            call()
