"""Operators and their gradients at large offsets, extreme magnitudes and zeros."""

import re
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch.nn import functional as fn

import strida as sd
from tests.support.extremes import KINDS, Audit, centred, standardised
from tests.support.onnx_models import model_of, normal

IMAGE = (2, 4, 3, 6)
CONSTANTS = {
    "last": [-1],
    "one": np.int64(1),
    "three": np.float32(3),
    "low": np.float32(0),
    "high": np.float32(6),
    "labels": np.arange(36).reshape(2, 3, 6) % 4,
    "shares": np.float32([1, 2, 0.5, 0]),
    "near": np.full(4, 2, np.float32),
    "far": np.full(4, 4000, np.float32),
    "up": np.float32([1, 1, 2, 2]),
    "size": [2, 1, 3, 4],
}


class Case(NamedTuple):
    """The inputs are x, which takes each kind of values, and then a and b."""

    node: str
    reference: Any
    others: tuple = ()
    shape: tuple = IMAGE
    kinds: Any = KINDS  # Fewer where the problem is ill-conditioned, or its value overflows.


def _channels(a):
    return a[:, None, None]


def _mean_variance(x):
    spread = torch.linalg.vector_norm(centred(x, (0, 2, 3)), 2, (0, 2, 3), True) / 6
    return centred(x, (0, 2, 3)) / (spread + 1e-9)


def _unit_vectors(x, p):
    norm = torch.linalg.vector_norm(x, p, -1, True)
    return x / torch.where(norm == 0, torch.inf, norm)


def _lp_pool(x, p):
    return torch.linalg.vector_norm(x.unfold(2, 2, 1).unfold(3, 2, 1), p, (-2, -1))


def _loss(function, **options):
    labels, shares = (torch.tensor(CONSTANTS[name]) for name in ("labels", "shares"))
    return lambda x: function(x, labels, shares.double(), ignore_index=1, **options)


def _log_sum_exp(x, axis):
    """PyTorch's own gradient does not share among huge equal values."""
    largest = x.detach().amax(axis, True)
    return (x - largest).logsumexp(axis, True) + largest


def _running_log_sum_exp(x):
    return torch.cat([_log_sum_exp(x[:, : n + 1], 1) for n in range(x.shape[1])], 1)


def _determinant(x):
    """PyTorch's own gradient is zero for some singular matrices whose cofactors are not."""
    return (x[:, 0] * x[:, 1].cross(x[:, 2], -1)).sum(-1)


def _running_case(name, mean):
    return Case(
        f"BatchNormalization(x, a, b, {name}, near)",
        lambda x, a, b: (x - mean) / (2 + 1e-5) ** 0.5 * _channels(a) + _channels(b),
        CHANNELS,
    )


def _grid_case(mode, padding, kinds=KINDS):
    return Case(
        f'GridSample<mode = "{mode}", padding_mode = "{padding}">(a, x)',
        lambda x, a: fn.grid_sample(a, x, f"bi{mode}", padding, align_corners=False),
        (IMAGE,),
        (2, 3, 5, 2),
        kinds,
    )


def _tanh_gelu(x):
    return fn.gelu(x, approximate="tanh")


PLAIN = "Abs Acos Asin Asinh Atan Atanh Cos Cosh Erf Exp Expm1 Log Log1p Neg Reciprocal Relu"
PLAIN += " Sigmoid Sin Sinh Sqrt Tan Tanh"
CHANNELS, ROW = ((4,), (4,)), ((6,), (6,))
CASES = [
    *(Case(f"{name}(x)", getattr(torch, name.lower())) for name in PLAIN.split()),
    Case("Acosh(x)", lambda x: torch.log(x + (x - 1).sqrt() * (x + 1).sqrt())),
    Case("Celu<alpha = 2.0>(x)", lambda x: fn.celu(x, 2)),
    Case("Clip(x, low, high)", lambda x: x.clamp(0, 6)),
    Case("Clip(x, low)", lambda x: x.clamp(0)),
    Case("Elu<alpha = 0.5>(x)", lambda x: fn.elu(x, 0.5)),
    Case("Gelu(x)", fn.gelu),
    Case('Gelu<approximate = "tanh">(x)', _tanh_gelu),
    Case("GeGLU(x, a)", lambda x, a: fn.gelu(x) * a, (IMAGE,)),
    Case("HardSigmoid<alpha = 0.16666667>(x)", fn.hardsigmoid),
    Case("HardSwish(x)", fn.hardswish),
    Case("LeakyRelu(x)", fn.leaky_relu),
    Case("Mish(x)", fn.mish),
    Case("PRelu(x, a)", fn.prelu, ((1,),)),
    Case("Selu(x)", fn.selu),
    Case("Shrink<bias = 0.5>(x)", fn.softshrink),
    Case("Softplus(x)", fn.softplus),
    Case("Softsign(x)", fn.softsign),
    Case("SwiGLU(x, a)", lambda x, a: fn.silu(x) * a, (IMAGE,)),
    Case("Swish(x)", fn.silu),
    Case("ThresholdedRelu(x)", lambda x: fn.threshold(x, 1, 0)),
    Case("Div(x, a)", torch.div, ((6,),)),
    Case("Div(a, x)", lambda x, a: a / x, (IMAGE,)),
    Case("Max(x, a)", torch.maximum, ((6,),)),
    Case("Mean(x, a, x)", lambda x, a: (2 * x + a) / 3, ((6,),)),
    Case("Mod<fmod = 1>(x, three)", lambda x: torch.fmod(x, 3)),
    Case("Pow(x, three)", lambda x: x**3),
    Case("Pow(three, x)", lambda x: 3**x),
    Case("CumProd(x, one)", lambda x: x.cumprod(1)),
    Case("CumSum(x, one)", lambda x: x.cumsum(1)),
    Case("LogCumSumExp<axis = 1>(x)", _running_log_sum_exp),
    Case("ReduceL1(x, last)", lambda x: x.abs().sum(-1, True)),
    Case("ReduceL2(x, last)", lambda x: x.norm(2, -1, True)),
    Case("ReduceLogSum(x, last)", lambda x: x.sum(-1, True).log()),
    Case("ReduceLogSumExp(x, last)", lambda x: _log_sum_exp(x, -1)),
    Case("ReduceMax(x, last)", lambda x: x.amax(-1, True)),
    Case("ReduceMean(x, last)", lambda x: x.mean(-1, True)),
    Case(
        "ReduceProd(x, last)",
        lambda x: x.prod(-1, True),
        kinds=[kind for kind in KINDS if kind != "outliers"],
    ),
    Case("ReduceSumSquare(x, last)", lambda x: x.square().sum(-1, True)),
    Case("Softmax(x)", lambda x: x.softmax(-1)),
    Case("LogSoftmax<axis = 1>(x)", lambda x: x.log_softmax(1)),
    Case("NegativeLogLikelihoodLoss<ignore_index = 1>(x, labels, shares)", _loss(fn.nll_loss)),
    Case("SoftmaxCrossEntropyLoss<ignore_index = 1>(x, labels, shares)", _loss(fn.cross_entropy)),
    Case(
        "BatchNormalization<training_mode = 1>(x, a, b, shares, shares)",
        lambda x, a, b: standardised(x, (0, 2, 3)) * _channels(a) + _channels(b),
        CHANNELS,
    ),
    _running_case("near", 2),
    _running_case("far", 4000),
    Case(
        "GroupNormalization<num_groups = 2>(x, a, b)",
        lambda x, a, b: (
            standardised(x.reshape(2, 2, -1), 2).reshape(IMAGE) * _channels(a) + _channels(b)
        ),
        CHANNELS,
    ),
    Case(
        "InstanceNormalization(x, a, b)",
        lambda x, a, b: standardised(x, (2, 3)) * _channels(a) + _channels(b),
        CHANNELS,
    ),
    Case("LayerNormalization(x, a, b)", lambda x, a, b: standardised(x, -1) * a + b, ROW),
    Case("LRN<size = 3>(x)", lambda x: fn.local_response_norm(x, 3)),
    Case("LRN<size = 3, beta = 0.5>(x)", lambda x: fn.local_response_norm(x, 3, beta=0.5)),
    Case("LpNormalization(x)", lambda x: _unit_vectors(x, 2)),
    Case("LpNormalization<p = 1>(x)", lambda x: _unit_vectors(x, 1)),
    Case("MeanVarianceNormalization(x)", _mean_variance),
    Case("RMSNormalization(x, a)", lambda x, a: fn.rms_norm(x, (6,), a, 1e-5), ((6,),)),
    Case("AveragePool<kernel_shape = [2, 2]>(x)", lambda x: fn.avg_pool2d(x, 2, 1)),
    Case("MaxPool<kernel_shape = [2, 2]>(x)", lambda x: fn.max_pool2d(x, 2, 1)),
    Case("LpPool<kernel_shape = [2, 2]>(x)", lambda x: _lp_pool(x, 2)),
    Case("LpPool<kernel_shape = [2, 2], p = 3>(x)", lambda x: _lp_pool(x, 3)),
    Case("GlobalAveragePool(x)", lambda x: x.mean((2, 3), True)),
    Case("GlobalLpPool<p = 3>(x)", lambda x: torch.linalg.vector_norm(x, 3, (2, 3), True)),
    Case("Conv(x, a, b)", fn.conv2d, ((3, 4, 2, 2), (3,))),
    Case("Det(x)", _determinant, (), (2, 3, 3), ("ordinary", "hundreds", "zeros", "sparse")),
    Case("Gemm(x, a, b)", lambda x, a, b: x @ a + b, ((6, 5), (5,)), (4, 6)),
    Case('Einsum<equation = "nchw,w->nch">(x, a)', torch.matmul, ((6,),)),
    Case('Resize<mode = "linear">(x, , up)', lambda x: fn.interpolate(x, None, 2, "bilinear")),
    Case('Resize<mode = "cubic">(x, , up)', lambda x: fn.interpolate(x, None, 2, "bicubic")),
    Case("AffineGrid(x, size)", lambda x: fn.affine_grid(x, [2, 1, 3, 4], False), shape=(2, 2, 3)),
    Case(
        "GridSample(x, a)", lambda x, a: fn.grid_sample(x, a, align_corners=False), ((2, 3, 5, 2),)
    ),
    _grid_case("linear", "zeros"),
    _grid_case("linear", "border"),
    _grid_case("cubic", "zeros"),
    _grid_case("linear", "reflection", ("ordinary", "tiny", "sparse")),
    Case("Attention(x, a, b)", fn.scaled_dot_product_attention, (IMAGE, IMAGE)),
    Case("ai.onnx.preview.FlexAttention(x, a, b)", fn.scaled_dot_product_attention, (IMAGE, IMAGE)),
    Case(
        'CausalConvWithState<activation = "silu">(x, a)',
        lambda x, a: fn.silu(fn.conv1d(fn.pad(x, (2, 0)), a, groups=4)),
        ((4, 1, 3),),
        (2, 4, 6),
    ),
    Case("com.microsoft.BiasGelu(x, a)", lambda x, a: fn.gelu(x + a), ((6,),)),
    Case("com.microsoft.FastGelu(x)", _tanh_gelu),
    Case("com.microsoft.QuickGelu(x)", lambda x: x * torch.sigmoid(1.702 * x)),
    Case(
        "com.microsoft.SkipLayerNormalization(x, x, a, b)",
        lambda x, a, b: standardised(2 * x, -1, 1e-12) * a + b,
        ROW,
        (2, 3, 6),
    ),
]


CHAINS = {
    "p = Sigmoid(x)": fn.logsigmoid,
    "p = Softmax<axis = 1>(x)": lambda x: x.log_softmax(1),
}


def function_of(case, before=""):
    names = ["x", *"ab"[: len(case.others)]]
    inputs = ", ".join(f"float[] {name}" for name in names)
    words = re.findall(r"\w+", case.node)
    used = {name: value for name, value in CONSTANTS.items() if name in words}
    text = f"g ({inputs}) => (float[] y) {{ {before} y = {case.node} }}"
    model = sd.onnx.load(model_of(text, 29, **used))
    return lambda *arrays: model.apply({}, dict(zip(names, arrays, strict=True)))[0]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.node)
@pytest.mark.slow
def test_values_and_gradients(case):
    audit = Audit(function_of(case), case.reference)
    others = [normal(*shape, seed=n + 1) for n, shape in enumerate(case.others)]
    for kind in case.kinds:
        audit.check(kind, KINDS[kind](normal(*case.shape)).astype(np.float32), *others)


@pytest.mark.parametrize("node", ["Softmax", "ReduceLogSumExp", "LogCumSumExp"])
def test_minus_infinity_masks_an_element(node):
    case = next(case for case in CASES if case.node.startswith(node))
    x = normal(*IMAGE)
    x[:, 1:, :, 1:][x[:, 1:, :, 1:] < 0] = -np.inf
    Audit(function_of(case), case.reference).check("masked", x)


@pytest.mark.parametrize("node", ["NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"])
def test_ignored_labels_may_have_any_logits(node):
    case = next(case for case in CASES if case.node.startswith(node))
    is_ignored = CONSTANTS["labels"][:, None] == 1
    audit = Audit(
        function_of(case), lambda x: case.reference(x.masked_fill(torch.tensor(is_ignored), 0))
    )
    for fill in (np.nan, np.inf, -np.inf):
        audit.check(str(fill), np.where(is_ignored, np.float32(fill), normal(*IMAGE)))


@pytest.mark.parametrize("chain", CHAINS)
def test_the_logarithm_of_a_probability_does_not_underflow(chain):
    audit = Audit(function_of(Case("Log(p)", None), chain), CHAINS[chain])
    audit.check(chain, normal(*IMAGE) * 150)


def test_a_grid_at_infinity_samples_nothing():
    grid = normal(2, 3, 5, 2)
    grid[:, 0, :, 0], grid[:, 1, 2] = np.inf, -np.inf
    case = _grid_case("cubic", "zeros")
    audit = Audit(function_of(case), lambda x, a: case.reference(x.clamp(-9, 9), a))
    audit.check("infinite", grid, normal(*IMAGE))
