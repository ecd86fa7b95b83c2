import random

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.conv.winograd import forward as winograd
from tests.support.convolutions import check_random_convolution, in_torch
from tests.support.effort import draws
from tests.support.emulator import NEON
from tests.support.graphs import GuardedDevice, assert_same, run_compiled, step_names
from tests.support.kernels import TARGETS

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(1, 64, 28, 28)).astype("f4"), RNG.normal(size=(64, 64, 3, 3)).astype("f4")
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.processor)


@each_target
def test_convolutions_agree_with_pytorch(target):
    for number in draws(35):
        device = GuardedDevice(target, choice=number)
        check_random_convolution(number + 100 * TARGETS.index(target), device)


@pytest.mark.slow
def test_convolutions_as_neon(tmp_path):
    for number in range(1000, 1005):
        check_random_convolution(number, GuardedDevice(NEON, tmp_path, choice=3), False)


def check_schedule(target, schedule, x, w, options):
    device, bias = GuardedDevice(target), RNG.normal(size=len(w)).astype("f4")
    stride, padding, dilation, groups = options
    named = dict(zip(("stride", "padding", "dilation", "groups"), options, strict=True))
    results = run_compiled(lambda x: sd.nn.conv(x, w, bias, **named), x, device=device)
    expected = in_torch(x, w, stride, padding, dilation, groups)
    assert_same(results, [(expected + bias.reshape(-1, *[1] * (x.ndim - 2))).astype("f4")])
    assert device.launches[-1].generator.__module__.endswith(schedule)


def random_geometry(rng, width):
    """The extents, the window, the padding and the dilation."""
    rank = rng.choice([1, 2, 2, 3])
    window, dilation = rng.choices([1, 2, 3, 5], k=rank), rng.choice([1, 1, 2])
    padding = [(rng.randrange(4), rng.randrange(4)) for _ in range(rank)]
    return (*[9] * (rank - 1), width), window, padding, dilation


@each_target
def test_few_results_lie_along_rows(target):
    for number in draws(10):
        rng = random.Random(number)
        extents, window, padding, dilation = random_geometry(rng, rng.choice([41, 64, 150, 300]))
        groups, inputs, outputs = rng.choice([(1, 1, 1), (3, 1, 1), (1, 5, 2), (2, 2, 1)])
        x = RNG.normal(size=(2, groups * inputs, *extents)).astype("f4")
        w = RNG.normal(size=(groups * outputs, inputs, *window)).astype("f4")
        check_schedule(target, "along_rows", x, w, (1, padding, dilation, groups))


@each_target
def test_narrow_groups_share_a_vector(target):
    for number in draws(10):
        rng = random.Random(number)
        extents, window, padding, dilation = random_geometry(rng, rng.choice([9, 14, 28]))
        groups, size = rng.choice([5, 32, 70]), rng.choice([1, 2, 4])
        x = RNG.normal(size=(1, groups * size, *extents)).astype("f4")
        w = RNG.normal(size=(groups * size, size, *window)).astype("f4")
        check_schedule(target, "depthwise", x, w, (rng.choice([1, 2]), padding, dilation, groups))


def test_a_nan_stays_in_its_narrow_group():
    x = np.ones((1, 32, 6, 6), "f4")
    x[0, 5] = np.nan
    y = np.asarray(sd.nn.conv(x, np.ones((32, 4, 3, 3), "f4"), groups=8))
    assert np.flatnonzero(np.isnan(y).any((0, 2, 3))).tolist() == [4, 5, 6, 7]


@each_target
@pytest.mark.parametrize("shape", [(5, 3), (2, 70, 500), (2, 1, 3, 17)])
def test_products_with_a_constant_matrix(target, shape):
    x, w = RNG.normal(size=shape).astype("f4"), RNG.normal(size=(shape[-1], 83)).astype("f4")
    results = run_compiled(lambda x: x @ w + w[0], x, device=GuardedDevice(target))
    assert_same(results, [(x.astype(float) @ w + w[0]).astype("f4")])


def test_a_bias_an_activation_and_a_residual_take_no_step():
    assert (
        len(step_names(lambda x: sd.nn.relu(sd.nn.conv(x, W, W[0, :, 0, 0], padding=1) + x), X))
        == 1
    )


def uses_winograd(**options):
    graph = sd.Graph()
    graph.output("y", sd.nn.conv(graph.input("x", X.shape), W, padding=1))
    program = graph.compile(**options)
    expected = in_torch(X, W, 1, [(1, 1)] * 2, 1, 1).astype("f4")
    assert_same([program.run({"x": X})["y"]], [expected], slack=4)
    return program._dense.program.launches()[-1].generator is winograd.generate


def test_winograd_has_two_switches(monkeypatch):
    assert uses_winograd() and not uses_winograd(winograd=False)
    monkeypatch.setenv("STRIDA_WINOGRAD", "0")
    assert not uses_winograd()


def conv_in_torch(x, w=W):
    return in_torch(x, w, 1, [(1, 1)] * 2, 1, 1).astype("f4")


def test_a_value_before_the_activation_is_kept_if_it_is_a_result():
    def block(x):
        y = sd.nn.conv(x, W, padding=1)
        return y, sd.nn.relu(y)

    assert_same(run_compiled(block, X), [conv_in_torch(X), conv_in_torch(X).clip(0)])


def test_shared_weights_are_not_changed_by_what_follows_one_use():
    def block(x):
        mean, var = np.ones(64, "f4"), np.full(64, 4, "f4")
        first = sd.nn.batch_norm(sd.nn.conv(x, W, padding=1), mean, var, eps=0)[0]
        return first, sd.nn.conv(x[:, :, :7, :7], W, padding=1), sd.nn.conv(x, W[::-1], padding=1)

    expected = [
        (conv_in_torch(X) - 1) / 2,
        conv_in_torch(X[:, :, :7, :7]),
        conv_in_torch(X, W[::-1]),
    ]
    assert_same(run_compiled(block, X), expected)


def test_padding_stays_zero_after_a_shift():
    assert_same(run_compiled(lambda x: sd.nn.conv(x + 5, W, padding=1), X), [conv_in_torch(X + 5)])


def test_a_part_that_is_written_in_place_may_be_used_again():
    def block(x):
        y, z = sd.nn.conv(x, W, padding=1), sd.nn.relu(x)
        return sd.concat([y, z, y], axis=1), sd.concat([z, y * 2], axis=1), z

    y, z = conv_in_torch(X), X.clip(0)
    assert_same(run_compiled(block, X), [np.hstack([y, z, y]), np.hstack([z, y * 2]), z])


def test_subnormals_come_back_after_a_convolution():
    sd.nn.conv(X, W)
    assert np.float32(1e-30) * np.float32(1e-10) > 0


def test_a_slice_of_weights_is_packed_apart_from_the_whole():
    graph, w = sd.Graph(), W[:, :16].copy()
    x, whole = graph.input("x", (1, 32, 28, 28)), graph.constant(w)
    graph.output("a", sd.nn.conv(x[:, :16], whole[:32], stride=2))
    graph.output("b", sd.nn.conv(x, whole, stride=2, groups=2))
    result = graph.compile(optimize=False).run({"x": X[:, :32]})["b"]
    assert_same([result], [in_torch(X[:, :32], w, 2, [], 1, 2).astype("f4")])
