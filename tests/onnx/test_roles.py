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
        ("h = Sub(x, c) y = MatMul(h, w)", VECTOR, False),
        ("s = Sub(x, column) h = Div(s, c) y = MatMul(h, w)", VECTOR, False),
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
