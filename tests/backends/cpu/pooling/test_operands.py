"""Pooling with computations fused into it, and gradients from a local argmax, on guarded memory."""

import random

import numpy as np
import pytest

import strida as sd
from strida.core import dtypes
from strida.ops.pooling.operators import with_local_argmax
from strida.tensor.dispatch import emit
from tests.support.effort import draws
from tests.support.graphs import (
    GuardedDevice,
    assert_compiles_right,
    assert_same,
    run_compiled,
    scattered,
)
from tests.support.kernels import TARGETS
from tests.support.problems import random_problem, random_values

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)


def float_problems(target, backward):
    for number in range(TARGETS.index(target) * 10**4, 10**5):
        problem = random_problem(number, backward)
        if dtypes.is_float(problem.inputs[0].dtype):
            yield random.Random(number), problem


def beside(rng, shape, axes, dtype):
    """A number, a value for each channel, or a whole array."""
    per_channel = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return scattered(rng, random_values(rng, rng.choice([(), per_channel, shape]), dtype))


@each_target
@pytest.mark.slow
def test_fused_pooling_agrees_with_the_steps_alone(target):
    device = GuardedDevice(target)
    for _, (rng, problem) in zip(draws(30), float_problems(target, False), strict=False):
        (x,), pooling = problem.inputs, problem.attributes._replace(return_indices=False)
        geometry = pooling.geometry(x.shape)
        scale, shift = (
            beside(rng, s, geometry.axes, x.dtype) for s in (x.shape, geometry.output_shape)
        )

        def f(x, scale, shift, problem=problem, pooling=pooling):
            return sd.maximum(emit(problem.operator, [x * scale], pooling), shift) - 1

        device.choice += 1
        assert_compiles_right(f, x, scale, shift, message=repr(problem), device=device)
    configs = [launch.config for launch in device.launches if hasattr(launch.config, "before")]
    assert sum(bool(config.before and config.after) for config in configs) > len(draws(15))


@each_target
@pytest.mark.slow
def test_gradients_from_a_local_argmax_agree_with_the_reference(target):
    device, count = GuardedDevice(target), 0
    for _, problem in float_problems(target, True):
        (x, dy), name = problem.inputs, problem.operator.removesuffix("_grad")
        if not with_local_argmax([x], problem.attributes).local_argmax:
            continue

        def f(x, dy, name=name, pooling=problem.attributes):
            return sd.vjp(lambda x: emit(name, [x], pooling), x)[1](dy)

        device.choice = count = count + 1
        expected = sd.ops.get(problem.operator).reference([x, dy], problem.attributes)
        assert_same(run_compiled(f, x, dy, device=device), expected, repr(problem))
        if count == 30:
            break


def test_padding_is_not_put_through_a_fused_expression():
    x = np.zeros((1, 1, 3, 3), np.float32)
    assert_compiles_right(lambda x: sd.sum_pool(x + 1, 3, stride=1, padding=1), x)
    assert_compiles_right(lambda x: sd.max_pool(-1 - x, 3, stride=1, padding=1), x)


@each_target
@pytest.mark.slow
def test_fused_gradients_agree_with_the_steps_alone(target):
    device = GuardedDevice(target)
    for _, (rng, problem) in zip(draws(20), float_problems(target, True), strict=False):
        (x, dy), name = problem.inputs, problem.operator.removesuffix("_grad")

        def f(x, dy, scale, name=name, pooling=problem.attributes):
            (dx,) = sd.vjp(lambda x: emit(name, [x], pooling), x)[1](dy * scale)
            return sd.where(x > 0, dx, 1), dx

        device.choice += 1
        scale = beside(rng, dy.shape, (), dy.dtype)
        dense = [np.copy(array, "K") for array in (x, dy.astype(x.dtype), scale.astype(x.dtype))]
        assert_compiles_right(f, *dense, message=repr(problem), device=device)
    configs = [
        launch.config for launch in device.launches if hasattr(launch.config, "backward_schedule")
    ]
    assert sum(bool(config.before and config.after) for config in configs) > len(draws(10))
