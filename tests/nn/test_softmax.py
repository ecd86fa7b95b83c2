"""`softmax` and `log_softmax`: masked rows, unusual inputs, and what their gradients keep."""

import numpy as np
import pytest
import torch
from scipy import special

import strida as sd
from strida import nn
from strida.compiler.fusion import fuse
from strida.compiler.passes import ALL, run_passes
from tests.support.graphs import assert_same, traced
from tests.support.onnx_models import normal

NAMES = ["softmax", "log_softmax"]


@pytest.mark.parametrize("name", NAMES)
def test_a_masked_row_has_no_gradient_and_a_nan_keeps_its_own(name, device):
    x, dy = normal(4, 5), normal(4, 5, seed=1)
    x[0], x[1, 2], x[2, 3], dy[0] = -np.inf, np.nan, -np.inf, np.nan
    leaf = torch.tensor(x, requires_grad=True)
    y = getattr(torch, name)(leaf, -1)
    dx = torch.autograd.grad(y, leaf, torch.tensor(dy))[0].numpy()
    dx[0] = 0

    def both(x, dy):
        y, backward = sd.vjp(getattr(nn, name), x)
        return y, *backward(dy)

    for way in (both, sd.jit(both)):
        found = way(sd.asarray(x, device=device), sd.asarray(dy, device=device))
        assert_same([each.to_device("cpu") for each in found], [y.detach().numpy(), dx], scale=1)


@pytest.mark.parametrize("name", NAMES)
def test_second_derivative(name):
    x, w = normal(3, 4).astype(float), normal(3, 4, seed=1).astype(float)
    leaf = torch.tensor(x, requires_grad=True)
    loss = (getattr(torch, name)(leaf, 0) * torch.tensor(w)).sum()
    (first,) = torch.autograd.grad(loss, leaf, create_graph=True)
    (expected,) = torch.autograd.grad((first**2).sum(), leaf)

    gradient = sd.grad(lambda x: (getattr(nn, name)(x, 0) * w).sum())
    second = sd.grad(lambda x: (gradient(x) ** 2).sum())
    assert_same([second(x), sd.jit(second)(x)], [expected.numpy()] * 2, slack=8)


@pytest.mark.parametrize("name", NAMES)
def test_unusual_shapes_axes_and_types(name):
    f, x = getattr(nn, name), np.arange(6).reshape(2, 1, 3)
    for axis in (1, (), (2, 0), None):
        assert_same([f(x, axis)], [getattr(special, name)(x.astype(float), axis)])
    assert f(np.float32(3)) == (name == "softmax")
    for shape in [(0, 3), (3, 0)]:
        empty, gradient = np.zeros(shape, "f4"), sd.grad(lambda x: f(x).sum())
        assert f(empty).shape == gradient(empty).shape == sd.jit(gradient)(empty).shape == shape
    with pytest.raises(sd.ShapeError, match=f"{name}.*axis 3"):
        f(x, 3)
    with pytest.raises(sd.DTypeError, match=f"{name}.*real numbers"):
        f(x * 1j)


@pytest.mark.parametrize("name", NAMES)
def test_it_is_one_node_of_a_trace(name):
    assert [node.op for node in traced(getattr(nn, name), normal(2, 3)).nodes] == [name]


def test_the_gradient_of_attention_needs_no_more_than_four_arrays_of_scores():
    q = normal(256, 4)
    program = sd.jit(sd.grad(lambda q: (nn.softmax(q @ q.mT) @ q * q).sum())).program(q)
    assert program.arena_bytes < 4.1 * 256 * 256 * 4


@pytest.mark.parametrize(
    "f",
    [lambda x: nn.softmax(x) * nn.log_softmax(x), sd.grad(lambda x: nn.log_softmax(x)[0, 0])],
    ids=["entropy", "gradient"],
)
def test_exponentials_are_computed_once(f):
    nodes = fuse(run_passes(traced(f, normal(4, 5)), ALL), optimize=True).nodes
    assert [part.op for node in nodes for part in node.parts].count("exp") == 1
