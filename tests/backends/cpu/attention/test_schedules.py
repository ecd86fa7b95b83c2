import random

import numpy as np
import pytest

import strida as sd
from tests.support.attention import attention, in_torch, normal, random_mask
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import (
    GuardedDevice,
    assert_same,
    run_compiled,
    run_eagerly,
    scattered,
    step_names,
)
from tests.support.kernels import TARGETS


def schedules(device):
    return {launch.generator.__module__.rpartition(".")[2] for launch in device.launches}


def check_blocks(number, device):
    rng = random.Random(number)
    queries, depth, width = (rng.choice([2, 5, 16, 33, 64, 75, 130]) for _ in range(3))
    keys = rng.choice([2, 5, 33, 130, 256, 257, 600])
    stack, shared = rng.choice([((), ()), ((2, 3), (2, 3)), ((2, 3), (2, 1))])
    q = normal(*stack, queries + 7, depth)
    k, v = (scattered(rng, normal(*shared, keys, size)) for size in (depth, width))
    mask = random_mask(rng, queries + 7, keys)
    results = run_compiled(attention, q, k, v, mask, device=device)
    assert_same(results, [in_torch(q, k, v, mask)], str(number))
    assert schedules(device) == {"blocks"}


def check_few_queries(number, device):
    rng = random.Random(number)
    queries, group = rng.choice([(1, 1), (1, 3), (1, 8), (2, 4), (5, 1)])
    depth, width = (rng.choice([16, 48, 64, 176]) for _ in range(2))
    keys, heads = rng.choice([2, 7, 64, 65, 300, 1001]), rng.choice([1, 3, 13])
    q = normal(heads, group, queries, depth)
    k, v = (normal(keys, heads, 1, size).transpose(1, 2, 0, 3) for size in (depth, width))
    mask = random_mask(rng, queries, keys)[..., :: rng.choice([1, -1])]
    results = run_compiled(attention, q, k, v, mask, device=device)
    assert_same(results, [in_torch(q, k, v, mask)], str(number))
    assert schedules(device) == {"few_queries"}


@pytest.mark.parametrize("check", [check_blocks, check_few_queries])
@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_it_agrees_with_pytorch(target, check):
    for number in draws(12):
        check(number + 100 * TARGETS.index(target), GuardedDevice(target))


@pytest.mark.slow
@pytest.mark.parametrize("check", [check_blocks, check_few_queries])
def test_as_neon(tmp_path, check):
    check(0, GuardedDevice(NEON, tmp_path))


@pytest.mark.parametrize("queries", [6, 30])
def test_nan_and_masked_rows_stay_in_their_rows(device, queries):
    q, k, v = normal(2, queries, 16), normal(2, 300, 16), normal(2, 300, 16)
    mask = np.ones((queries, 300), bool)
    q[0, 3, 1], mask[5], mask[2, :270] = np.nan, False, False
    assert_same(run_compiled(attention, q, k, v, mask, device=device), [in_torch(q, k, v, mask)])


@pytest.mark.parametrize("queries", [3, 30])
@pytest.mark.parametrize("slope", [-1, 1])
def test_the_largest_score_may_move_far_between_blocks(device, queries, slope):
    q, k, v = np.ones((queries, 16), "f4"), normal(700, 16), normal(700, 16)
    k[:, 0] = slope * np.arange(700) * 2
    mask = np.ones(700, bool)
    results = run_compiled(attention, q, k, v, mask, device=device)
    assert_same(results, [in_torch(q, k, v, mask)], scale=20)


@pytest.mark.parametrize("spoilt", [0, 1], ids=["key", "value"])
@pytest.mark.parametrize("number", [np.nan, np.inf])
def test_a_masked_key_is_not_skipped_if_it_would_bring_a_nan(device, spoilt, number):
    def f(q, k, v, bias):
        return sd.nn.softmax(q @ k.mT + bias) @ v

    arrays = [np.abs(normal(2, 30, 8)), *normal(2, 2, 300, 8)]
    arrays[1 + spoilt][0, 290, 3] = number
    bias = np.where(np.arange(300) < 40, 0, -np.inf).astype("f4")
    (y,) = run_compiled(f, *arrays, bias, device=device)
    assert np.isnan(y[0, :, 3]).all()
    assert_same([y], run_eagerly(f, *arrays, bias))


def weights_are_a_result(q, k, v):
    weights = sd.nn.softmax(q @ k)
    return weights @ v, weights


def scores_are_used_again(q, k, v):
    scores = q @ k
    return sd.nn.softmax(scores) @ v + scores


def softmax_runs_down(q, k, v):
    return sd.nn.softmax(q @ k, -2) @ v


def shares_are_not_of_one(q, k, v):
    powers = sd.exp((scores := q @ k) - sd.max(scores, -1, keepdims=True))
    return powers * (2 / sd.sum(powers, -1, keepdims=True)) @ v


@pytest.mark.parametrize(
    "f",
    [
        weights_are_a_result,
        scores_are_used_again,
        softmax_runs_down,
        shares_are_not_of_one,
    ],
)
def test_where_it_must_not_fuse(f):
    arrays = list(normal(3, 2, 12, 12))
    assert "attention" not in step_names(f, *arrays)
    assert_same(run_compiled(f, *arrays), run_compiled(f, *arrays, optimize=False))
