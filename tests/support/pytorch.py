"""Comparing `torch.compile(backend="strida")` with eager PyTorch."""

import copy

import torch

import strida as sd


def compiled(f, **options):
    """With nothing left over from another test."""
    torch.compiler.reset()
    sd.torch.fallbacks(clear=True)
    return torch.compile(f, backend="strida", **options)


def assert_same(ours, theirs, tolerance=1e-9):
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def twins(model, **options):
    """The model in float64, an equal one, and the first one compiled."""
    model = model.double()
    return model, copy.deepcopy(model), compiled(model, **options)


def step(run, model, x):
    """The result, the gradients and the buffers, after one seeded pass each way."""
    torch.manual_seed(0)
    model.zero_grad()
    y = run(x)
    (y * torch.arange(y.numel()).reshape(y.shape).cos()).sum().backward()
    return y, [weight.grad for weight in model.parameters()], list(model.buffers())
