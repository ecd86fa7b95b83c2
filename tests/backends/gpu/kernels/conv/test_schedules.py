"""Convolutions and their gradients against PyTorch in float64."""

import numpy as np
import pytest
import torch

import strida as sd
from strida.backends.gpu.kernels.conv import parts
from strida.compiler.pipeline import CompiledFunction
from tests.support.effort import draws
from tests.support.gpus import TILES, guarded_if_possible, on_tile, watching_kernels
from tests.support.graphs import run_compiled, traced


def check_layer(gpu, number, groups, inputs, outputs, is_channels_last):
    rng, rank = np.random.default_rng(number), number % 3 + 1
    window, stride, dilation = (rng.integers(1, n, rank).tolist() for n in (5, 3, 3))
    sides = rng.integers(7, [300, 20, 10][rank - 1], rank)
    x = rng.normal(size=(2, *sides, groups * inputs)).astype("f4")
    x = np.moveaxis(x, -1, 1).copy("K" if is_channels_last else "C")
    w = rng.normal(size=(groups * outputs, inputs, *window)).astype("f4")
    bias = rng.normal(size=len(w)).astype("f4")
    options = {"stride": stride, "padding": 1, "dilation": dilation, "groups": groups}

    def layer(x, w, bias):
        y, pull_back = sd.vjp(lambda x, w: sd.nn.conv(x, w, bias, **options), x, w)
        return y, *pull_back(y)

    leaves = [torch.tensor(each).double().requires_grad_() for each in (x, w, bias)]
    y = getattr(torch.nn.functional, f"conv{rank}d")(*leaves, **options)
    expected = y.detach(), *torch.autograd.grad(y, leaves[:2], y)
    with watching_kernels(gpu := guarded_if_possible(gpu)) as kernels:
        results = run_compiled(layer, x, w, bias, device=gpu)
    for ours, theirs in zip(results, expected, strict=True):
        tolerance = 2e-5 * float(theirs.abs().max())
        np.testing.assert_allclose(ours, theirs, atol=tolerance, err_msg=str(number))
    return kernels


@pytest.mark.parametrize("tile", TILES)
def test_implicit_gemm(gpu, tile, monkeypatch):
    monkeypatch.setattr(parts, "SHORTEST_PART", 40)
    for number in on_tile(tile, 3, monkeypatch):
        rng = np.random.default_rng(number)
        channels = (int(rng.choice(n)) for n in ([1, 2], [3, 9, 40], [8, 33, 140]))
        assert "conv.implicit_gemm" in check_layer(gpu, number, *channels, rng.random() < 0.6)


def test_depthwise(gpu, monkeypatch):
    monkeypatch.setattr(parts, "SHORTEST_PART", 40)
    for number in draws(5):
        kernels = check_layer(gpu, number, [32, 6, 7][number // 2 % 3], 1, 1, is_channels_last=True)
        assert {"conv.depthwise", "conv.direct_weight_gradient"} <= set(kernels)


def test_constant_weights_are_packed_once_and_kept_only_so(gpu):
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(2, 8, 9, 9)).astype("f4"), rng.normal(size=(16, 8, 3, 3)).astype("f4")
    compiled = CompiledFunction(traced(lambda x: sd.nn.conv(x, w), x), gpu)
    program = compiled.for_dense_inputs().program
    assert len(program.launches()) == 1
    assert sum(constant.strided.spec.nbytes for constant in program.constants) < 1.1 * w.nbytes
    expected = torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(w))
    np.testing.assert_allclose(gpu.to_host(*compiled.run([gpu.from_host(x)])), expected, atol=1e-4)
