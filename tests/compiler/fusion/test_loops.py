import numpy as np
import pytest

import strida as sd
from tests.support.graphs import assert_compiles_right, step_names

X = np.random.default_rng(0).normal(size=(2, 16, 8, 8)).astype(np.float32)


def softmax(x):
    powers = sd.exp(x - sd.max(x, axis=-1, keepdims=True))
    return powers / sd.sum(powers, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("f", "steps"),
    [
        (lambda x: sd.tanh(x * x) + x, ["multiply+tanh+add"]),
        (lambda x: sd.sqrt(sd.sum(x * x, axis=1, keepdims=True)), ["multiply+sum+sqrt"]),
        (lambda x: sd.sqrt(sd.sum(x * x, axis=1)), ["multiply+sum+sqrt"]),
        (lambda x: sd.sum(x * x) ** 0.5 / 2, ["multiply+sum+sqrt+divide"]),
        (softmax, ["max+subtract+exp+sum+divide+multiply"]),
        (lambda x: sd.nn.softmax(x * 2) + 1, ["multiply+max+subtract+exp+sum+divide+multiply+add"]),
        (lambda x: sd.max_pool(x * 2, 2) + 1, ["multiply > max_pool > add"]),
        (lambda x: sd.maximum(x @ x + 1, 0), ["matmul > add+maximum"]),
        (lambda x: sd.flip(x).mT[:, 1:] + 1, ["add"]),
        (lambda x: [y := x + 1, y * y], ["add+multiply"]),
        # Reductions of one array along the same axes read it once.
        (
            lambda x: [sd.sum(x, 0, keepdims=True), sd.max(x * x, 0, keepdims=True)],
            ["sum+multiply+max"],
        ),
        (lambda x: [sd.sum(x, 0, keepdims=True), sd.max(x, 1, keepdims=True)], ["sum", "max"]),
        # Pooling loads an element several times, so a costly function is stored first.
        (lambda x: sd.max_pool(sd.tanh(x), 3), ["tanh", "max_pool"]),
        # What is computed for each channel is not computed again for each element.
        (lambda x: x * sd.exp(x[:, :, :1, :1]), ["exp", "multiply"]),
    ],
)
def test_what_is_fused(f, steps):
    assert step_names(f, X) == steps
    assert_compiles_right(f, X)


def test_a_value_that_a_later_kernel_needs_is_not_fused_around_it():
    def f(x):
        y = x + 1
        return y * sd.max_pool(y, 3, stride=1, padding=1) - y

    assert_compiles_right(f, X)


def test_the_gradient_of_max_pooling_keeps_a_byte_for_each_result_and_not_x():
    def loss(x):
        return sd.sum(sd.max_pool(x @ np.eye(64, dtype=np.float32), 2) ** 2)

    program = sd.jit(sd.grad(loss)).program(np.ones((1, 8, 64, 64), np.float32))
    assert "uint8 (1, 8, 32, 32)" in program.to_dot()
    assert program.arena_bytes < 1.7 * 8 * 64 * 64 * 4


def test_scaled_deviations_are_recomputed_by_each_loop():
    def twice(x):
        scaled = (x - x.mean(0, keepdims=True)) * x[:1]
        return scaled / (scaled * scaled).sum(0, keepdims=True)

    assert sum("subtract+multiply" in name for name in step_names(twice, X)) == 2
    assert_compiles_right(twice, X)


def test_rows_that_lie_scattered_are_not_revisited():
    def normalised(x):
        return sd.nn.layer_norm(x, axis=(2, 3)), sd.argmax(x, axis=(2, 3))

    x = np.random.default_rng(0).normal(size=(2, 6, 5, 20)).astype("f4").transpose(0, 3, 1, 2)
    assert len(step_names(normalised, x)) > len(step_names(normalised, x.copy()))
    assert_compiles_right(normalised, x)
