"""Masks of attention and lengths of sequences: what they leave out has no effect."""

import numpy as np
import pytest
import torch
from torch.nn import functional as fn

import strida as sd
from tests.support.extremes import Audit
from tests.support.onnx_models import assert_agrees, fed, model_of, normal, single

QKV = [normal(2, 2, 5, 4, seed=seed) for seed in range(3)]
# Queries 0 and 3 may attend to nothing, and query 1 only to later keys.
ALLOWED = np.array([[0] * 5, [0, 0, 1, 1, 0], [1, 0, 1, 0, 1], [0] * 5, [1] * 5], bool)
BIAS = np.where(ALLOWED, normal(5, 5), -np.inf).astype(np.float32)
EXPORTED = """t = Transpose<perm = [0, 1, 3, 2]>(k) p = MatMul(q, t) s = Mul(p, half)
    a = Add(s, bias) w = Softmax(a) n = IsNaN(w) u = Where(n, zero, w) y = MatMul(u, v)"""
FLEX = """y = ai.onnx.preview.FlexAttention<
    score_mod = masked (float[] s) => (float[] t) { t = Add(s, bias) }>(q, k, v)"""


def attention_model(body):
    constants = {"allowed": ALLOWED, "bias": BIAS, "half": np.float32(0.5), "zero": np.float32(0)}
    text = f"g (float[] q, float[] k, float[] v) => (float[] y) {{ {body} }}"
    return sd.onnx.load(model_of(text, 24, **constants, lengths=[3, 0]))


def as_function(model, names):
    return lambda *arrays: model.apply({}, dict(zip(names, arrays, strict=True)))[0]


@pytest.mark.parametrize(
    ("body", "mask"),
    [
        ("y = Attention(q, k, v, allowed)", ALLOWED),
        ("y = Attention(q, k, v, bias)", BIAS.astype(float)),
        ("y = Attention<is_causal = 1>(q, k, v, allowed)", np.tril(ALLOWED)),
        (EXPORTED, BIAS.astype(float)),
        (FLEX, BIAS.astype(float)),
    ],
    ids=["bool", "float", "causal", "exported", "flex"],
)
def test_queries_that_attend_to_nothing(body, mask):
    audit = Audit(
        as_function(attention_model(body), "qkv"),
        lambda *qkv: fn.scaled_dot_product_attention(*qkv, torch.tensor(mask)),
    )
    audit.check("closed rows", *QKV)


def test_the_unused_end_of_a_cache_may_hold_anything():
    is_used = np.arange(5)[:, None] < np.reshape([3, 0], (2, 1, 1, 1))

    def reference(q, k, v):
        used = torch.tensor(is_used)
        return fn.scaled_dot_product_attention(q, k.where(used, 0), v.where(used, 0), used.mT)

    ours = as_function(attention_model("y = Attention(q, k, v, , , , lengths)"), "qkv")
    Audit(ours, reference).check("cache", QKV[0], *(np.where(is_used, x, np.nan) for x in QKV[1:]))


def test_closed_rows_in_onnxruntimes_attention():
    node = "com.microsoft.Attention<num_heads = 1>(x, weights, , , , bias)"
    model = single(node, 17, "float[] x, float[] weights", bias=BIAS[None, None])
    audit = Audit(
        as_function(sd.onnx.load(model), ["x", "weights"]),
        lambda x, w: fn.scaled_dot_product_attention(
            *(x @ w).chunk(3, -1), torch.tensor(BIAS).double()
        ),
    )
    audit.check("closed rows", normal(2, 5, 4), normal(4, 12))


@pytest.mark.parametrize("node", ["Attention(x, x, x, mask)", "Attention<is_causal = 1>(x, x, x)"])
def test_masked_attention_is_fused(node):
    model = sd.onnx.load(single(node, 23, "float[] x, bool[] mask"))
    steps = model.profile({"x": QKV[0], "mask": ALLOWED}).steps
    assert [step.name for step in steps if "matmul" in step.name or "attention" in step.name] == [
        "attention"
    ]


LAYERS = [("RNN", 1), ("GRU", 3), ("LSTM", 4)]


def recurrent_model(op, gates):
    return single(
        f'{op}<hidden_size = 3, direction = "bidirectional">(x, wx, wh, , n, start)',
        14,
        "float[] x, int32[3] n",
        "y, h",
        wx=normal(2, gates * 3, 2),
        wh=normal(2, gates * 3, 3),
        start=normal(2, 3, 3),
    )


@pytest.mark.parametrize(("op", "gates"), LAYERS)
def test_padded_steps_have_no_effect_on_gradients(op, gates):
    model, lengths = sd.onnx.load(recurrent_model(op, gates)), np.int32([1, 3, 0])
    is_live = np.arange(3)[:, None, None] < lengths[:, None]

    def loss(params, x):
        return sum(y.sum() for y in model.apply(params, {"x": x, "n": lengths}))

    def gradients(fill):
        x = np.where(is_live, normal(3, 3, 2), np.float32(fill))
        by_params, by_x = sd.grad(loss, argnums=(0, 1))(model.params, x)
        assert not np.asarray(by_x)[~is_live[..., 0]].any()
        return np.concatenate([np.ravel(each) for each in (*by_params.values(), by_x)])

    for fill in (np.nan, np.inf, 3e38):
        np.testing.assert_allclose(gradients(fill), gradients(1), equal_nan=False)


@pytest.mark.parametrize(("op", "gates"), LAYERS)
def test_a_sequence_without_steps_ends_in_zeros(op, gates):
    model = recurrent_model(op, gates)
    assert_agrees(model, *([normal(2, 3, 2), np.int32(n)] for n in ([2, 0, 1], [0, 0, 0])))


@pytest.mark.parametrize("steps", [2, 11])
@pytest.mark.parametrize("op", ["GRU", "ReverseSequence"])
def test_lengths_out_of_range_are_refused(op, steps):
    reverse = single("ReverseSequence(x, n)", 14, "float[] x, int32[3] n")
    session = sd.onnx.InferenceSession(recurrent_model(op, 3) if op == "GRU" else reverse)
    for wrong in (-1, steps + 1):
        with pytest.raises(
            sd.BoundsError, match=f"length is {wrong}, but must be from 0 to {steps}"
        ):
            fed(session, [normal(steps, 3, 2), np.int32([1, wrong, steps])])
