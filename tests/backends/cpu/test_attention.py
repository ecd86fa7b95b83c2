import random

import numpy as np
import pytest
import torch

import strida as sd
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_same, run_compiled, scattered, step_names
from tests.support.kernels import TARGETS

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def attention(q, k, v, mask):
    return sd.nn.softmax(sd.where(mask, q @ k.mT * 0.25, -np.inf)) @ v


def in_torch(q, k, v, mask):
    q, k, v = (torch.tensor(np.array(x, float)) for x in (q, k, v))
    scores = torch.where(torch.tensor(np.array(mask)), q @ k.mT * 0.25, -np.inf)
    return (scores.softmax(-1) @ v).float().numpy()


def check(number, device):
    rng = random.Random(number)
    queries, keys, depth, width = (rng.choice([2, 5, 16, 33, 64, 75, 130]) for _ in range(4))
    stack, shared = rng.choice([((), ()), ((2, 3), (2, 3)), ((2, 3), (2, 1))])
    q = normal(*stack, queries, depth)
    k, v = (scattered(rng, normal(*shared, keys, size)) for size in (depth, width))
    mask = normal(*rng.choice([(keys,), (queries, keys)])) > -1
    mask[..., 0] = True
    results = run_compiled(attention, q, k, v, mask, device=device)
    assert_same(results, [in_torch(q, k, v, mask)], str(number))
    assert [launch.generator.__module__.rpartition(".")[2] for launch in device.launches] == [
        "attention"
    ]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_it_agrees_with_pytorch(target):
    for number in range(10):
        check(number + 100 * TARGETS.index(target), GuardedDevice(target))


@pytest.mark.slow
def test_as_neon(tmp_path):
    check(0, GuardedDevice(NEON, tmp_path))


def test_nan_and_masked_rows_stay_in_their_rows(device):
    arrays = q, _, _, mask = (
        normal(2, 9, 8),
        normal(2, 20, 8),
        normal(2, 20, 4),
        np.ones((9, 20), bool),
    )
    q[0, 3, 1], mask[5] = np.nan, False
    assert_same(run_compiled(attention, *arrays, device=device), [in_torch(*arrays)])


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


def queries_are_not_dense(q, k, v):
    return sd.nn.softmax(q.mT @ k) @ v


@pytest.mark.parametrize(
    "f",
    [
        weights_are_a_result,
        scores_are_used_again,
        softmax_runs_down,
        shares_are_not_of_one,
        queries_are_not_dense,
    ],
)
def test_where_it_must_not_fuse(f):
    arrays = list(normal(3, 2, 12, 12))
    assert "attention" not in step_names(f, *arrays)
    assert_same(run_compiled(f, *arrays), run_compiled(f, *arrays, optimize=False))
