"""Each function of `sd.nn` and its gradient beside PyTorch's, on every device."""

import functools

import numpy as np
import pytest
import torch
from torch.nn import functional

import strida as sd
from tests.support.graphs import assert_same

RNG = np.random.default_rng(0)


def normal(*shape):
    return np.asarray(RNG.normal(size=shape), np.float32)


def check(device, ours, theirs, *arrays, gradient_scale=None):
    result = ours(*(sd.asarray(array, device=device) for array in arrays))
    assert result.device is device
    leaves = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    expected = theirs(*leaves)
    assert_same([result], [expected.detach()], slack=2)

    dy, floats = normal(*result.shape), [x for x in leaves if x.requires_grad]

    def gradients(dy, *given):
        others = given[len(floats) :]
        return sd.vjp(lambda *primals: ours(*primals, *others), *given[: len(floats)])[1](dy)

    wanted = torch.autograd.grad(expected, floats, torch.tensor(dy))
    for each in (gradients, sd.jit(gradients)):
        found = each(*(sd.asarray(array, device=device) for array in (dy, *arrays)))
        assert_same(found, wanted, slack=4, scale=gradient_scale)


X = normal(2, 4, 7, 9)
PAIRS = {
    "relu": (sd.nn.relu, functional.relu),
    "sigmoid": (lambda x: sd.nn.sigmoid(x * 60), lambda x: torch.sigmoid(x * 60)),
    "gelu": (sd.nn.gelu, functional.gelu),
    "gelu by tanh": tuple(
        lambda x, f=f: f(x, approximate="tanh") for f in (sd.nn.gelu, functional.gelu)
    ),
    "softmax": (lambda x: sd.nn.softmax(x * 90, 1), lambda x: torch.softmax(x * 90, 1)),
    "log_softmax": (sd.nn.log_softmax, lambda x: torch.log_softmax(x, -1)),
    "layer_norm": (
        lambda x: sd.nn.layer_norm(x, x[0, 0], x[1, 1]),
        lambda x: functional.layer_norm(x, (7, 9), x[0, 0], x[1, 1]),
    ),
    "silu": (sd.nn.silu, functional.silu),
    "leaky_relu": (sd.nn.leaky_relu, functional.leaky_relu),
    "leaky_relu at its kink": tuple(
        lambda x, f=f: f(x - x[:1], 0.3) for f in (sd.nn.leaky_relu, functional.leaky_relu)
    ),
    "rms_norm": (
        lambda x: sd.nn.rms_norm(x, x[0, 0]),
        lambda x: functional.rms_norm(x, (7, 9), x[0, 0]),
    ),
    "rms_norm near its eps": (
        lambda x: sd.nn.rms_norm(x / 4096),
        lambda x: functional.rms_norm(x / 4096, (9,)),
    ),
    "group_norm": tuple(
        lambda x, f=f: f(x, 2, x[0, :, 0, 0], x[1, :, 1, 1])
        for f in (sd.nn.group_norm, functional.group_norm)
    ),
    "group_norm of vectors": tuple(
        lambda x, f=f: f(x[0, 0], 3) for f in (sd.nn.group_norm, functional.group_norm)
    ),
    "group_norm with the channels last": (
        lambda x: sd.nn.group_norm(x, 3, x[0, 0, 0], layout="NHWC"),
        lambda x: functional.group_norm(x.movedim(3, 1), 3, x[0, 0, 0]).movedim(1, 3),
    ),
    "instance_norm": tuple(
        lambda x, f=f: f(x, weight=x[0, :, 0, 0], bias=x[1, :, 1, 1])
        for f in (sd.nn.instance_norm, functional.instance_norm)
    ),
    "instance_norm of one image": (
        lambda x: sd.nn.instance_norm(x[0], bias=x[1, 0, 0], layout="HWC"),
        lambda x: functional.instance_norm(x[:1].movedim(3, 1), bias=x[1, 0, 0])[0].movedim(0, 2),
    ),
    "linear": tuple(
        lambda x, f=f: f(x, x[0, 0], x[1, 1, :, 0]) for f in (sd.nn.linear, functional.linear)
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_functions_of_one_array(name, device):
    # Where these two saturate, the gradient is what is left of 1 - 1.
    check(device, *PAIRS[name], X, gradient_scale=1 if name in ("sigmoid", "softmax") else None)


def test_cross_entropy(device):
    logits, labels = normal(5, 7), np.array([0, 6, 2, 2, 1])
    check(device, sd.nn.cross_entropy, functional.cross_entropy, logits, labels)
    options = {"ignore_index": 255, "label_smoothing": 0.2}
    both = (
        functools.partial(f, **options) for f in (sd.nn.cross_entropy, functional.cross_entropy)
    )
    check(device, *both, normal(2, 7, 2), np.array([[255, 6], [2, 1]]))
    for label in (-1, 7):
        gradient = sd.grad(sd.nn.cross_entropy)
        for call in (sd.nn.cross_entropy, gradient, sd.jit(gradient)):
            with pytest.raises(
                sd.BoundsError, match=f"label {label} is out of range: .* 7 classes"
            ):
                call(sd.asarray(logits[:2], device=device), sd.asarray([1, label], device=device))


@pytest.mark.parametrize("options", [{}, {"ignore_index": 2, "label_smoothing": 0.2}])
def test_cross_entropy_with_class_weights(options, device):
    weight = np.float32([1, 0, 2, 0.5, 3])
    check(
        device,
        lambda *a: sd.nn.cross_entropy(*a, weight=sd.asarray(weight, device=device), **options),
        lambda *a: functional.cross_entropy(*a, weight=torch.tensor(weight), **options),
        normal(2, 5, 3),
        np.array([[0, 4, 2], [1, 3, 4]]),
    )


@pytest.mark.parametrize("padding_idx", [None, 0, -1])
def test_embedding(padding_idx, device):
    ours, theirs = (
        lambda w, indices, f=f: f(indices, w, padding_idx)
        for f in (sd.nn.embedding, functional.embedding)
    )
    check(device, ours, theirs, normal(5, 3), np.int32([[0, 4, 2], [2, 2, 4]]))


W = normal(5, 3)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: sd.nn.embedding([0, 5], W), sd.BoundsError, "table is 5, but must be from 0 to 4"),
        (lambda: sd.jit(sd.nn.embedding)(np.array(-1), W), sd.BoundsError, "table is -1"),
        (lambda: sd.nn.embedding([0.0], W), sd.DTypeError, "an index .* has type float"),
        (lambda: sd.nn.embedding([0], W[0]), sd.ShapeError, "a row for each index"),
        (lambda: sd.nn.embedding([0], W, 5), sd.BoundsError, "padding_idx is 5"),
        (lambda: sd.nn.rms_norm(X, W[0]), sd.ShapeError, r"\(3,\)"),
        (lambda: sd.nn.rms_norm(W[:, :1], W[0]), sd.ShapeError, "weight has shape"),
        (lambda: sd.nn.group_norm(X, 3), sd.ShapeError, "4 channels cannot form 3 groups"),
        (lambda: sd.nn.group_norm(X, 0), sd.ShapeError, "num_groups must be at least 1"),
        (lambda: sd.nn.group_norm(X, 2, W[0, :2]), sd.ShapeError, "weight has shape"),
        (lambda: sd.nn.group_norm(W[0], 1), sd.ShapeError, "the axes N and C"),
        (lambda: sd.nn.instance_norm(W), sd.ShapeError, "no spatial axis"),
        (lambda: sd.nn.instance_norm(W, layout="HW"), sd.ShapeError, "has no C"),
        (lambda: sd.nn.cross_entropy(W, [0] * 5, weight=[1.0]), sd.ShapeError, "3 classes, but"),
        (lambda: sd.nn.cross_entropy(W, [3] * 5, weight=W[0]), sd.BoundsError, "label 3 is out"),
    ],
)
def test_bad_input_is_explained(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(training):
    arrays = [X, normal(4), normal(4) ** 2, normal(4), normal(4)]
    tensors = list(map(torch.tensor, arrays))
    y, running = sd.nn.batch_norm(*arrays, training=training, momentum=0.3)
    expected = functional.batch_norm(*tensors, training=training, momentum=0.3)
    assert_same([y, *running], [expected, *tensors[1:3]], slack=2)


@pytest.mark.parametrize("training", [False, True])
def test_batch_norm_by_its_input_and_weights(training, device):
    mean, var = normal(4), normal(4) ** 2

    def ours(x, *affine):
        running = (sd.asarray(each, device=device) for each in (mean, var))
        return sd.nn.batch_norm(x, *running, *affine, training=training)[0]

    def theirs(x, *affine):
        return functional.batch_norm(x, torch.tensor(mean), torch.tensor(var), *affine, training)

    check(device, ours, theirs, X + 3, normal(4), normal(4))


def test_second_derivatives_through_convolution_and_batch_norm():
    arrays = [X.astype("f8"), normal(3, 4, 3, 3).astype("f8")]

    def ours(x, w):
        y = sd.nn.conv(x, w, stride=2, padding=1)
        return sd.sum(sd.nn.batch_norm(y, np.zeros(3), np.ones(3), training=True)[0] ** 3)

    def penalty(x, w):
        return sum(sd.sum(each**2) for each in sd.grad(ours, (0, 1))(x, w))

    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y = functional.batch_norm(functional.conv2d(*leaves, None, 2, 1), None, None, training=True)
    first = torch.autograd.grad((y**3).sum(), leaves, create_graph=True)
    expected = torch.autograd.grad(sum((each**2).sum() for each in first), leaves)
    assert_same(sd.jit(sd.grad(penalty, (0, 1)))(*arrays), expected, slack=100)


@pytest.mark.parametrize("seed", range(8))
def test_conv_transpose(seed, device):
    rng, rank, groups = np.random.default_rng(seed), seed % 3 + 1, seed % 2 + 1
    window, stride, dilation = rng.integers(1, 4, (3, rank)).tolist()
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    options |= {"padding": rng.integers(0, 2, rank).tolist(), "output_padding": min(stride) - 1}
    theirs = getattr(functional, f"conv_transpose{rank}d")
    arrays = normal(2, 4, *[5] * rank), normal(4, 3, *window), normal(3 * groups)
    check(
        device,
        lambda *a: sd.nn.conv_transpose(*a, **options),
        lambda *a: theirs(*a, **options),
        *arrays,
    )


@pytest.mark.parametrize(
    ("window", "stride", "dilation"), [(3, 2, 1), (4, 2, 1), (2, 3, 1), (3, 1, 2), (2, 2, 3)]
)
def test_conv_transpose_carries_a_nan_only_where_its_taps_reach(window, stride, dilation):
    x, w = normal(1, 4, 6, 6), normal(4, 3, window, window)
    x[0, 1, 2, 3] = np.nan
    y = sd.nn.conv_transpose(x, w, stride=stride, dilation=dilation)
    expected = np.zeros(y.shape, bool)
    taps = dilation * np.arange(window)
    expected[..., 2 * stride + taps[:, None], 3 * stride + taps] = True
    np.testing.assert_array_equal(np.isnan(y), expected)


def test_conv_in_other_layouts_and_types():
    w = normal(5, 4, 3, 2)
    expected = functional.conv2d(
        torch.tensor(np.pad(X, [(0, 0), (0, 0), (1, 1), (0, 1)])), torch.tensor(w)
    )
    y = sd.nn.conv(X[0].transpose(1, 2, 0), w, padding="same", layout="HWC")
    assert_same([y], [expected[0].permute(1, 2, 0)])
    y = sd.nn.conv(X.astype("f2"), w.astype("f2"), padding="same")
    assert_same([y], [expected.half()])


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        ("nearest", {"size": (10, 4)}),
        ("nearest", {"scale": 1.7}),
        ("nearest", {"scale": 1.05}),
        ("linear", {"scale": 1.05}),
        ("linear", {"size": (3, 20)}),
        ("linear", {"size": (12, 1), "align_corners": True}),
        ("linear", {"scale": 0.4, "antialias": True}),
        ("cubic", {"scale": (2.5, 0.6)}),
        ("cubic", {"size": (3, 4), "antialias": True}),
    ],
)
def test_resize(mode, options, device):
    theirs = {key.replace("scale", "scale_factor"): value for key, value in options.items()}
    theirs["mode"] = mode if mode == "nearest" else f"bi{mode}"
    check(
        device,
        lambda x: sd.nn.resize(x, mode=mode, **options),
        lambda x: functional.interpolate(x, **theirs),
        X,
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sd.nn.conv(X, normal(2, 3, 1, 1)), "conv: x has 4 channels"),
        (lambda: sd.nn.conv(X, normal(2, 4, 8, 1)), "conv: no window fits"),
        (lambda: sd.nn.conv(X, normal(2, 4, 1)), "conv: .* one to three spatial"),
        (lambda: sd.nn.conv(X, normal(2, 4, 1, 1), normal(3)), "conv: the bias has shape"),
        (lambda: sd.nn.conv(X, np.ones((2, 4, 1, 1))), "conv: .* convert with astype"),
        (lambda: sd.nn.linear(X, normal(3, 8)), "linear: .* needs weights of O, I"),
        (lambda: sd.nn.resize(X), "resize: give either size or scale"),
        (lambda: sd.nn.gelu(X, approximate="fast"), "gelu: approximate"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(sd.StridaError, match=message):
        call()
