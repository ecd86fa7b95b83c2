"""Norms that an exporter wrote out step by step have PyTorch's gradients at zero."""

import numpy as np
import pytest
import torch
from torch.nn import functional as fn

import strida as sd
from tests.support.onnx_models import from_pytorch, model_of, normal

NORMS = {
    "std": lambda x: x.std(-1),
    "cubic": lambda x: x.norm(p=3, dim=-1),
    "below one": lambda x: x.norm(p=0.5, dim=-1),
    "normalize": lambda x: fn.normalize(x + 1, p=3, dim=-1) + x.norm(p=4),
    "pairwise": lambda x: fn.pairwise_distance(x, x * 0, eps=0),
    "cdist": lambda x: torch.cdist(x, x * 2),
    "cdist by a product": lambda x: torch.cdist(x, x * 2, compute_mode="use_mm_for_euclid_dist"),
}


@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
def test_an_exported_norm_has_pytorchs_gradient_at_zero(norm):
    class Network(torch.nn.Module):
        def forward(self, x):
            return norm(x)

    x = normal(4, 8) * np.float32([[1], [0], [1], [1]])
    model, tensor = sd.onnx.load(from_pytorch(Network(), x)), torch.tensor(x, requires_grad=True)
    (expected := norm(tensor).sum()).backward()
    assert tensor.grad.isfinite().all()
    value, gradient = sd.value_and_grad(lambda x: model.apply({}, {"x": x})[0].sum())(x)
    np.testing.assert_allclose(value, expected.item(), rtol=1e-4)
    np.testing.assert_allclose(gradient, tensor.grad, rtol=1e-4, atol=1e-4)


def test_the_root_of_a_plain_value_keeps_its_infinite_slope():
    model = sd.onnx.load(model_of("g (float[2] x) => (float[2] y) { y = Sqrt(x) }"))
    gradient = sd.grad(lambda x: model.apply({}, {"x": x})[0].sum())(np.float32([0, 4]))
    assert gradient.tolist() == [np.inf, 0.25]
