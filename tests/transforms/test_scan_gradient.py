"""Each function is written once, for strida and for PyTorch, whose scan is a Python loop."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch

import strida as sd
from tests.support.graphs import assert_same, run_compiled, run_eagerly, traced

RNG = np.random.default_rng(0)
H, XS, W = (RNG.normal(size=shape) for shape in [(2, 3), (4, 2, 3), (3, 3)])


def looped(step, carry, xs, reverse=False):
    ys = []
    for x in xs.flip(0) if reverse else xs:
        carry, y = step(carry, x)
        ys.append(y)
    return carry, torch.stack(ys[::-1] if reverse else ys)


TORCH = SimpleNamespace(
    scan=looped,
    tanh=torch.tanh,
    sqrt=torch.sqrt,
    stop_gradient=torch.Tensor.detach,
    cond=lambda test, if_true, if_false: if_true() if test else if_false(),
)


def recurrent(m, h, xs, w, reverse=False):
    def step(h, x):
        h = m.tanh(x + h @ w.T + w[0])
        return h, h

    h, ys = m.scan(step, h, xs, reverse=reverse)
    return (ys * xs).sum() + (h * h).sum()


def nested(m, h, xs, w):
    def inner(v, row):
        return m.tanh(w @ v + row), v * row

    v, ys = m.scan(lambda v, x: m.scan(inner, v, x), h[0], xs)
    return v.sum() + (ys * ys).sum()


def branching(m, h, xs, w):
    def step(h, x):
        return m.cond(x.sum() > 0, lambda: m.tanh(h @ w), lambda: h * x), h

    return (m.scan(step, h, xs)[1] ** 2).sum()


def rotating(m, h, xs, w):
    """What is differentiated reaches a carry, and a gradient leaves it, only after some steps."""

    def step(carry, x):
        a, b, c, count, weights = carry
        return (m.tanh(b), c @ weights, a * x, count + 1, weights), a * count

    still = m.stop_gradient(h)
    return m.scan(step, (still, still, h, 0, w), xs)[0][0].sum()


def resetting(m, h, xs, w):
    return m.scan(lambda h, x: (m.stop_gradient(x), m.tanh(h @ w[:, :2]) * x[:, 1:]), h, xs)[
        1
    ].sum()


def with_unused_root(m, h, xs, w):
    """The root's derivative is infinite, so even a gradient of zero must not reach it."""
    return m.scan(lambda h, x: (m.tanh(h @ w + x @ w), m.sqrt(h - h)), h, xs)[0].sum()


def reverse(m, h, xs, w):
    return recurrent(m, h, xs, w, reverse=True)


def one_step(m, h, xs, w):
    return recurrent(m, h, xs[:1], w)


LOSSES = [recurrent, reverse, one_step, nested, branching, rotating, resetting, with_unused_root]


def in_torch(loss, order):
    arrays = [torch.tensor(x, requires_grad=True) for x in (H, XS, W)]
    value = loss(TORCH, *arrays)
    for _ in range(order):
        gradients = torch.autograd.grad(value, arrays, create_graph=True, materialize_grads=True)
        value = sum((dx * dx).sum() for dx in gradients)
    return [dx.detach().numpy() for dx in gradients]


def first(loss):
    return sd.grad(lambda *arrays: loss(sd, *arrays), (0, 1, 2))


@pytest.mark.parametrize("loss", LOSSES)
def test_gradients(loss):
    expected = in_torch(loss, 1)
    assert_same(run_eagerly(first(loss), H, XS, W), expected, slack=10)
    assert_same(run_compiled(first(loss), H, XS, W), expected, slack=10)


def test_gradients_on_each_device(device):
    results = run_compiled(first(recurrent), H, XS, W, device=device)
    assert_same(results, in_torch(recurrent, 1), slack=10)


@pytest.mark.parametrize("loss", [recurrent, nested, branching])
def test_second_derivatives(loss):
    second = sd.grad(lambda *xs: sum((dx * dx).sum() for dx in first(loss)(*xs)), (0, 1, 2))
    assert_same(run_compiled(second, H, XS, W), in_torch(loss, 2), slack=100)


@pytest.mark.parametrize("loss", [nested, branching])
def test_the_gradient_by_a_constant(loss):
    by_w = run_compiled(lambda xs: sd.grad(lambda w: loss(sd, H, xs, w))(W), XS)
    assert_same(by_w, in_torch(loss, 1)[2:], slack=10)


def test_an_empty_scan_passes_the_gradient_through():
    expected = [2 * H, XS[:0], 0 * W]
    assert_same(run_eagerly(first(recurrent), H, XS[:0], W), expected)
    assert_same(run_compiled(first(recurrent), H, XS[:0], W), expected)


def products(function):
    return sum(node.op == "matmul" for node in function.nodes)


def test_a_matrix_gets_its_gradient_from_one_product_after_the_loop():
    function = traced(first(recurrent), H, XS, W)
    forward, backward = (node.attributes.body for node in function.nodes if node.op == "scan")
    assert (products(forward), products(backward), products(function)) == (1, 1, 1)


def test_nothing_is_saved_that_the_backward_pass_does_not_read():
    def loss(xs, w):
        return sd.scan(lambda h, x: (h @ w + x, None), H, xs)[0].sum()

    function = traced(sd.value_and_grad(loss), XS, W)
    forward = next(node for node in function.nodes if node.op == "scan")
    assert [y.shape for y in forward.outputs] == [H.shape]


def with_an_unused_root(m, h, xs, w):
    """The last x is zero, where the root's derivative is infinite."""
    return m.scan(lambda c, x: (m.sqrt(c * x * w[0]), c), h, xs)[1].sum()


def with_a_chain_of_unused_carries(m, h, xs, w):
    def step(carry, x):
        a, b, c = carry
        return (b * w[1], m.sqrt(c * x), m.sqrt(c + x)), a

    (a, _, _), ys = m.scan(step, (h, h * 2, h * 3), xs)
    return (a * ys).sum()


@pytest.mark.parametrize("length", [2, 3, 4])
@pytest.mark.parametrize("loss", [with_an_unused_root, with_a_chain_of_unused_carries])
def test_a_last_carry_that_nothing_uses_adds_no_nan(loss, length):
    arrays = abs(H), abs(XS[:length]), abs(W)
    arrays[1][-1] = 0
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    expected = torch.autograd.grad(loss(TORCH, *leaves), leaves)
    assert all(each.isfinite().all() for each in expected)
    assert_same(run_compiled(first(loss), *arrays), expected, slack=10)
