import random

import numpy as np
import pytest

import strida as sd
from tests.support.attention import attention, in_torch, normal, random_mask
from tests.support.effort import draws
from tests.support.gpus import guarded_if_possible, watching_kernels
from tests.support.graphs import assert_same, run_compiled, run_eagerly, scattered


def test_it_agrees_with_pytorch(gpu):
    for number in draws(6):
        rng = random.Random(number)
        depth, width = (rng.choice([2, 5, 16, 33, 64, 75, 130]) for _ in range(2))
        queries, keys = rng.choice([17, 64, 65, 150]), rng.choice([2, 33, 64, 130, 257])
        stack, shared = rng.choice([((), ()), ((2, 3), (2, 3)), ((2, 3), (2, 1))])
        q, mask = normal(*stack, queries, depth), random_mask(rng, queries, keys)
        k, v = (scattered(rng, normal(*shared, keys, size)) for size in (depth, width))
        with watching_kernels(gpu := guarded_if_possible(gpu)) as kernels:
            results = run_compiled(attention, q, k, v, mask, device=gpu)
        assert_same(results, [in_torch(q, k, v, mask)], str(number))
        assert "attention" in kernels and "gemm.matmul" not in kernels


def test_a_decoders_query_reads_its_shared_keys_as_they_lie(gpu):
    q, (k, v), mask = normal(2, 3, 1, 64), normal(2, 2, 1, 70, 64), np.arange(70) < 50
    with watching_kernels(gpu := guarded_if_possible(gpu)) as kernels:
        results = run_compiled(attention, q, k, v, mask, device=gpu)
    assert_same(results, [in_torch(q, k, v, mask)])
    assert len(kernels["gemm.matmul"]) == 2


@pytest.mark.parametrize("huge", [1, 3e38])
def test_rows_that_are_cleared_still_show_a_value_that_is_not_finite(gpu, huge):
    def f(q, k, v, bias):
        weights = sd.nn.softmax(q @ k.mT + bias)
        return sd.where(sd.isnan(weights), 0, weights) @ v

    q, k, bias = normal(20, 8), normal(100, 8), np.zeros((20, 100), np.float32)
    v = np.float32(np.random.default_rng(0).uniform(0.5, 1, (100, 8)) * huge)
    q[1, 0], bias[2], bias[3, 70], bias[4, :90], v[5, 6] = np.nan, -np.inf, np.inf, -np.inf, np.nan
    with watching_kernels(gpu) as kernels:
        (y,) = run_compiled(f, q, k, v, bias, device=gpu)
    assert "attention" in kernels and not y[1:4, :6].any() and np.isnan(y[:, 6]).all()
    assert_same([y], run_eagerly(f, q, k, v, bias))
