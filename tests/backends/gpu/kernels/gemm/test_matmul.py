"""Products of floats, halves, bytes and quantised blocks, on each schedule."""

import numpy as np
import pytest

from strida.backends.gpu.kernels.gemm.few_rows import FewRows
from tests.support.effort import draws
from tests.support.gpus import TILES, guarded_if_possible, on_tile, watching_kernels
from tests.support.graphs import assert_same, run_compiled
from tests.support.integer_products import check_matmul
from tests.support.narrow_weights import check_blocks, check_halves
from tests.support.random_kernels import check_random_product


@pytest.mark.parametrize("tile", TILES)
@pytest.mark.parametrize(
    ("check", "count"), [(check_random_product, 3), (check_blocks, 2), (check_matmul, 1)]
)
def test_each_tile(gpu, tile, check, count, monkeypatch):
    for number in on_tile(tile, count, monkeypatch):
        check(number, guarded_if_possible(gpu))


@pytest.mark.parametrize(
    ("check", "count", "family"),
    [
        (check_blocks, 10, "gemm.dequantized"),
        (check_halves, 3, "gemm.matmul"),
        (check_matmul, 8, "gemm.matmul"),
    ],
)
def test_narrow_weights_reach_their_kernel(gpu, check, count, family):
    for number in draws(count, first=1000):
        with watching_kernels(gpu := guarded_if_possible(gpu)) as kernels:
            check(number, gpu)
        assert family in kernels, number


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(2, 64, 36), (15, 333, 7)])
def test_a_few_rows(gpu, order, shape):
    (rows, depth, columns), rng = shape, np.random.default_rng(0)
    a, b = (np.float32(rng.integers(-9, 9, n)) for n in [(3, rows, depth), (3, depth, columns)])
    b = b if order == "C" else b.mT.copy().mT
    with watching_kernels(gpu := guarded_if_possible(gpu)) as kernels:
        results = run_compiled(lambda a, b: a @ b + b[:, :1], a, b, device=gpu)
    assert_same(results, [a @ b + b[:, :1]], slack=0)
    assert [type(config.schedule) for config in kernels["gemm.matmul"]] == [FewRows]
