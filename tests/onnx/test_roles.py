"""Which of a model's constants are in `params`."""

import numpy as np
import pytest
import torch
from torch import nn

import strida as sd
from tests.support.onnx_models import from_pytorch, model_of, normal

ONE, VECTOR = np.float32([0.4]), normal(3)
MASK = np.triu(np.full((3, 3), -np.inf, "f4"), 1)


@pytest.mark.parametrize(
    ("body", "c", "is_weight"),
    [
        ("h = MatMul(x, w) y = Mul(h, c)", ONE, False),
        ("h = MatMul(x, w) y = Div(h, c)", ONE[None], False),
        ("h = MatMul(x, w) y = Add(h, c)", ONE, False),
        ("h = MatMul(x, w) r = Sqrt(c) y = Mul(h, r)", ONE, False),
        ("h = MatMul(x, column) y = Add(c, h)", ONE, True),
        ("h = MatMul(x, column) t = Transpose(c) y = Add(h, t)", ONE, True),
        ("h = Gemm(x, column, column) y = Add(h, c)", ONE, False),
        ("y = Gemm(x, column, c)", ONE, True),
        ("h = MatMul(x, w) y = PRelu(h, c)", ONE, True),
        ("h = MatMul(x, w) t = Transpose(c) y = PRelu(h, t)", ONE, True),
        ("h = MatMul(x, column) y = LayerNormalization(h, c)", ONE, True),
        ("h = MatMul(x, w) y = Mul(h, c)", VECTOR, True),
        ("h = Add(x, c) y = MatMul(h, w)", VECTOR, True),
        ("h = Sub(x, c) y = MatMul(h, w)", VECTOR, True),
        ("s = Sub(x, column) h = Div(s, c) y = MatMul(h, w)", VECTOR, True),
        ("h = MatMul(x, w) y = Max(h, c)", VECTOR, True),
        ("h = MatMul(x, w) y = Max(h, c)", ONE, False),
        ("h = MatMul(x, w) y = PRelu(h, c)", ONE[0], False),
        ("y = Sub(x, c)", VECTOR, True),
        ("h = MatMul(x, w) s = Add(h, c) y = Softmax(s)", MASK, False),
        ("h = MatMul(x, w) s = Add(h, c) y = Softmax(s)", normal(3, 3, seed=1), True),
        ("h = MatMul(x, w) on = Greater(h, c) y = Where(on, h, x)", VECTOR, False),
        ("h = MatMul(x, w) on = Cast<to = 9>(c) y = Where(on, h, x)", VECTOR, False),
    ],
)
def test_a_constant_is_a_weight_by_its_role(body, c, is_weight):
    text = f"g (float[3,3] x) => (float[] y) {{ {body} }}"
    params = sd.onnx.load(model_of(text, c=c, w=normal(3, 3), column=normal(3, 1))).params
    assert ("c" in params) == is_weight and ("w" in params) == (" w)" in body)


def test_the_statistics_of_an_input_are_listed_as_constants_and_can_be_trained():
    body = "s = Sub(x, pixel_mean) h = Div(s, STD) m = MatMul(h, w) y = Sub(m, mean)"
    arrays = {"pixel_mean": VECTOR, "STD": VECTOR, "w": normal(3, 3), "mean": VECTOR}
    model = sd.onnx.load(model_of(f"g (float[3] x) => (float[3] y) {{ {body} }}", **arrays))
    assert list(model.params) == ["w", "mean"] and list(model.constants) == ["pixel_mean", "STD"]
    grads = sd.grad(lambda p: model.apply(p, {"x": VECTOR})[0].sum())(model.constants)
    np.testing.assert_allclose(grads["pixel_mean"], -arrays["w"].sum(1) / VECTOR, rtol=1e-5)


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.width, self.tau = (nn.Parameter(torch.rand(6) + 1) for _ in range(3))
        self.logit_scale, self.gate = (nn.Parameter(torch.tensor(1.5)) for _ in range(2))
        self.register_buffer("eps", torch.tensor(1e-3))

    def forward(self, x):
        x = torch.maximum((x - self.centre) / self.width + 2, self.tau) * self.gate + self.eps
        return torch.tanh(self.logit_scale * x @ x.T / 50) + self.gate


def test_parameters_in_unusual_places_get_pytorchs_gradients():
    torch.manual_seed(0)
    network, x = Unusual(), normal(4, 6)
    model = sd.onnx.load(from_pytorch(network, x))
    grads = sd.grad(lambda p: model.apply(p, {"x": x})[0].sum())(model.params)
    network(torch.tensor(x)).sum().backward()
    assert grads.keys() == dict(network.named_parameters()).keys()
    for name, w in network.named_parameters():
        np.testing.assert_allclose(grads[name], w.grad, atol=1e-5)


def test_scalars_that_the_newer_exporter_merged_are_told_apart():
    text = "g (float[3] x) => (float[3] y) { a = Mul(x, t) b = Mul(a, t) y = Add(b, t) }"
    source = model_of(text, t=np.float32(2))
    for node, argument in zip(source.graph.node, ["%p_t", "%p_u", "2.0"], strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=f"(args = (%x, {argument}))")
    model = sd.onnx.load(source)
    assert (list(model.params), list(model.constants)) == (["t#1of3", "t#2of3"], ["t#3of3"])


class Formulas(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.rand(6))
        self.register_buffer("scale", torch.tensor([0.3]))
        self.gate = nn.Parameter(torch.tensor([0.7]))
        self.layers = nn.Sequential(
            nn.Linear(6, 6),
            nn.GroupNorm(2, 4),
            nn.LayerNorm(6, elementwise_affine=False),
            nn.PReLU(),
        )
        self.head = nn.Linear(6, 1)

    def forward(self, x):
        x = self.layers(x - self.mean) + torch.arange(6.0)
        x = torch.softmax(x @ x.transpose(1, 2) * self.scale, -1) @ x
        x = nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True)
        return self.head(x * self.gate)


def test_an_export_has_the_parameters_of_its_network():
    network = Formulas()
    params = sd.onnx.load(from_pytorch(network, normal(1, 4, 6))).params
    assert sorted(w.size for w in params.values()) == sorted(
        w.numel() for w in network.parameters()
    )
