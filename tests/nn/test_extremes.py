"""The functions of `sd.nn` at large offsets, extreme magnitudes and masks, and in float16."""

import numpy as np
import pytest
import torch
from torch.nn import functional as fn

import strida as sd
from strida import nn
from tests.support.extremes import KINDS, Audit, standardised

X = np.random.default_rng(0).standard_normal((6, 5, 7))
LABELS = np.arange(42).reshape(6, 7) % 5
MEAN, VAR = np.full(5, 4000, np.float32), np.full(5, 1 / 64, np.float32)
LOSS = {"ignore_index": 2, "label_smoothing": 0.1}
PAIRS = {
    "relu": (nn.relu, fn.relu),
    "sigmoid": (nn.sigmoid, torch.sigmoid),
    "gelu": (nn.gelu, fn.gelu),
    "gelu by tanh": (
        lambda x: nn.gelu(x, approximate="tanh"),
        lambda x: fn.gelu(x, approximate="tanh"),
    ),
    "softmax": (nn.softmax, lambda x: x.softmax(-1)),
    "log_softmax": (nn.log_softmax, lambda x: x.log_softmax(-1)),
    "layer_norm": (nn.layer_norm, lambda x: standardised(x, -1)),
    "silu": (nn.silu, fn.silu),
    "leaky_relu": (nn.leaky_relu, fn.leaky_relu),
    "rms_norm": (lambda x: nn.rms_norm(x, eps=1e-5), lambda x: fn.rms_norm(x, (7,), eps=1e-5)),
    "group_norm": (
        lambda x: nn.group_norm(x, 2, layout="CNL"),
        lambda x: standardised(x.reshape(2, 3, 5, 7), (1, 3)).reshape(x.shape),
    ),
    "instance_norm": (nn.instance_norm, lambda x: standardised(x, -1)),
    "cross_entropy with weights": (
        lambda x: nn.cross_entropy(x, LABELS, weight=np.arange(1.0, 6), **LOSS),
        lambda x: fn.cross_entropy(x, torch.tensor(LABELS), torch.arange(1, 6).double(), **LOSS),
    ),
    "batch_norm": (
        lambda x: nn.batch_norm(x, MEAN, VAR)[0],
        lambda x: (x - 4000) / (1 / 64 + 1e-5) ** 0.5,
    ),
    "batch_norm in training": (
        lambda x: nn.batch_norm(x, MEAN, VAR, training=True)[0],
        lambda x: standardised(x, (0, 2)),
    ),
    "cross_entropy": (
        lambda x: nn.cross_entropy(x, LABELS, **LOSS),
        lambda x: fn.cross_entropy(x, torch.tensor(LABELS), **LOSS),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.slow
def test_values_and_gradients(name):
    audit = Audit(*PAIRS[name])
    for kind, make in KINDS.items():
        audit.check(kind, make(X).astype(np.float32))


def test_layer_norm_on_a_gpu(gpu):
    audit = Audit(*PAIRS["layer_norm"], gpu)
    for kind, make in KINDS.items():
        audit.check(kind, make(X).astype(np.float32))


@pytest.mark.parametrize("name", [name for name in PAIRS if name != "batch_norm"])
def test_float16_is_rounded_once(name):
    ours, theirs = PAIRS[name]
    for x in (np.float16(X), np.float16(X * 300), np.float16(np.tanh(X) * 60000)):
        with np.errstate(over="ignore"):
            wanted = theirs(torch.tensor(x).double()).numpy().astype(np.float16)
        found = np.asarray(ours(x))
        assert found.dtype == np.float16
        np.testing.assert_allclose(found, wanted, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("length", [3, 100, 769, 40001])
def test_constant_rows_give_zeros(length):
    values = np.float32([0.1, -123.456, 54321.7, 7e11, -3e25, 2e36, -3e38])
    assert not np.asarray(nn.layer_norm(np.repeat(values[:, None], length, 1))).any()


@pytest.mark.parametrize("function", [nn.layer_norm, nn.softmax, nn.log_softmax])
def test_a_row_takes_one_kernel(function):
    x = np.float32(X)
    assert len(sd.jit(lambda x: function(x)).program(x).profile({"x": x}).steps) == 1


def test_ignored_labels_may_have_any_logits():
    ours, theirs = PAIRS["cross_entropy"]
    is_ignored = LABELS[:, None] == 2
    audit = Audit(ours, lambda x: theirs(x.masked_fill(torch.tensor(is_ignored), 0)))
    for fill in (np.nan, np.inf, -np.inf):
        audit.check(str(fill), np.where(is_ignored, fill, X).astype(np.float32))
