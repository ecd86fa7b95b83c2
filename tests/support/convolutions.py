"""Seeded convolutions of each schedule's kind, checked against PyTorch in float64."""

import random

import numpy as np
import torch

import strida as sd
from tests.support.graphs import assert_same, run_compiled, scattered

KINDS = ("any", "pointwise", "first", "depthwise", "winograd")
AFTER = (lambda y, other: y, lambda y, other: sd.nn.relu(y + other), lambda y, other: y * y)


def torch_convolution(x, w, stride, padding, dilation, groups):
    padded = torch.nn.functional.pad(x, [n for pair in padding[::-1] for n in pair])
    return getattr(torch, f"conv{x.ndim - 2}d")(padded, w, None, stride, 0, dilation, groups)


def in_torch(x, w, *geometry, **options):
    x, w = (torch.tensor(np.array(array, np.float64)) for array in (x, w))
    return torch_convolution(x, w, *geometry, **options).numpy()


def random_layer(rng, kind):
    """The shapes of x and of the weights, and the options."""

    def draw(low, high, count):
        return tuple(rng.integers(low, high + 1, count).tolist())

    rank = 2 if kind == "winograd" else int(rng.choice([1, 2, 2, 3]))
    groups, (inputs, outputs) = int(rng.choice([1, 1, 2, 3])), draw(1, 80, 2)
    window, stride, dilation = draw(1, 6 - rank, rank), draw(1, 3, rank), draw(1, 2, rank)
    if kind == "pointwise":
        window, inputs = (1,) * rank, int(rng.choice([inputs, 450]))
    elif kind == "first":
        inputs = int(rng.integers(1, 5))
    elif kind == "depthwise":
        groups, inputs, outputs = inputs + 1, 1, int(rng.choice([1, 1, 2, 3]))
    elif kind == "winograd":
        groups, window, stride, dilation = 1, (3, 3), (1, 1), (1, 1)
        inputs, outputs = inputs + 7, outputs + 7
    padding = tuple(draw(0, 2 * (rng.random() < 0.7), 2) for _ in range(rank))
    axes = zip(window, dilation, padding, draw(0, (60, 24, 5)[rank - 1], rank), strict=True)
    sizes = [max((taps - 1) * gap + 1 - sum(pair), 1) + more for taps, gap, pair, more in axes]
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    x = (int(rng.integers(1, 3)), groups * inputs, *sizes)
    return x, (groups * outputs, inputs, *window), options


def check_random_convolution(number, device, has_constant_weights=None):
    rng, placing = np.random.default_rng(number), random.Random(number)
    kind, after = KINDS[number % len(KINDS)], AFTER[rng.integers(len(AFTER))]
    *shapes, options = random_layer(rng, kind)
    dtype = rng.choice(["float32"] * 5 + ["float64", "int32"] * (kind != "winograd"))
    x, w = (scattered(placing, rng.normal(0, 3, shape).astype(dtype)) for shape in shapes)
    y = in_torch(x, w, **options)
    other = scattered(placing, rng.normal(0, 3, y.shape[rng.integers(2) :]).astype(dtype))
    is_constant = rng.random() < 0.5 if has_constant_weights is None else has_constant_weights

    def layer(x, given, other):
        return after(sd.nn.conv(x, w if is_constant else given, **options), other)

    expected = np.asarray(after(sd.asarray(y), other)).astype(dtype)
    message = f"{number}: {kind} {dtype} {shapes} {options}"
    assert_same(run_compiled(layer, x, w, other, device=device), [expected], message, slack=4)


def check_random_gradients(number, device):
    rng, placing = np.random.default_rng(number), random.Random(number)
    kind = KINDS[number % len(KINDS)]
    (batch, *rest), weights, options = random_layer(rng, kind)
    dtype = rng.choice(["float32"] * 5 + ["float64"] * (kind != "winograd"))
    shapes = (
        (batch * int(rng.choice([1, 1, 7])), *rest),
        weights,
    )  # Enough pixels for several parts.
    x, w = (scattered(placing, rng.normal(0, 3, shape).astype(dtype)) for shape in shapes)
    if rng.random() < 0.5:
        x = np.moveaxis(scattered(placing, np.moveaxis(x, 1, -1)), -1, 1)
    theirs = [torch.tensor(np.array(array, np.float64), requires_grad=True) for array in (x, w)]
    y = torch_convolution(*theirs, **options)
    dy = scattered(placing, rng.normal(0, 3, y.shape).astype(dtype))
    expected = torch.autograd.grad(y, theirs, torch.tensor(np.array(dy, np.float64)))

    def gradients(x, w, dy):
        return sd.vjp(lambda x, w: sd.nn.conv(x, w, **options), x, w)[1](dy)

    results, message = (
        run_compiled(gradients, x, w, dy, device=device),
        f"{number}: {shapes} {options}",
    )
    assert_same(results, [each.numpy().astype(dtype) for each in expected], message, slack=4)
