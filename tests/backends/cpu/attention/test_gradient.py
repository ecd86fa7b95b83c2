import random

import numpy as np
import pytest
import torch

from strida.ops.dot_product_attention import BACKWARD, Causality
from strida.tensor.dispatch import emit
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_same, run_compiled, scattered
from tests.support.kernels import TARGETS
from tests.support.onnx_models import normal


def in_torch(dy, q, k, v, bias, is_causal):
    stack = dy.shape[:-2]
    q, k, v = inputs = [
        torch.tensor(np.array(np.broadcast_to(x, stack + x.shape[-2:]), float), requires_grad=True)
        for x in (q, k, v)
    ]
    scores = q @ k.mT + sum(torch.tensor(np.array(x)) for x in bias)
    if is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape, dtype=bool).triu(1), -np.inf)
    gradients = torch.autograd.grad(scores.softmax(-1) @ v, inputs, torch.tensor(np.array(dy)))
    return [x.float().numpy() for x in gradients]


def check(number, device):
    rng = random.Random(number)
    queries, keys = (rng.choice([1, 5, 33, 96, 97, 300]) for _ in range(2))
    depth, width = (rng.choice([1, 5, 16, 48, 70]) for _ in range(2))
    stack, shared = rng.choice([((), ()), ((2, 3), (2, 3)), ((2, 3), (2, 1))])
    shapes = [(*stack, queries, width), (*stack, queries, depth)]
    shapes += [(*shared, keys, depth), (*shared, keys, width)]
    shapes += rng.choice([[], [(1, keys)], [(queries, keys)], [(queries, 1)]])
    arrays = [scattered(rng, normal(*shape, seed=n) / 2) for n, shape in enumerate(shapes)]
    is_causal = rng.random() < 0.5
    results = run_compiled(
        lambda *xs: emit(BACKWARD, xs, Causality(is_causal)), *arrays, device=device
    )
    assert_same(results, in_torch(*arrays[:4], arrays[4:], is_causal), str(number), scale=4)
    assert [x.generator.__module__.rpartition(".")[2] for x in device.launches] == ["gradient"]


@pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)
def test_it_agrees_with_pytorch(target):
    for number in draws(16):
        check(number + 100 * TARGETS.index(target), GuardedDevice(target))


@pytest.mark.slow
def test_as_neon(tmp_path):
    check(1, GuardedDevice(NEON, tmp_path))
