"""Products and convolutions on each shape of tile."""

import numpy as np
import pytest
import torch

import strida as sd
from strida.backends.gpu.kernels import convolution, gemm
from tests.support.effort import draws
from tests.support.gpus import guarded_if_possible
from tests.support.graphs import run_compiled
from tests.support.random_kernels import check_random_product

pytestmark = pytest.mark.slow


@pytest.fixture(params=[gemm.SMALL, gemm.LARGE, gemm.TALL], ids=["small", "large", "tall"])
def seeds(request, monkeypatch):
    monkeypatch.setattr(gemm.TileShape, "of", lambda *sizes: request.param)
    monkeypatch.setattr(convolution, "SHORTEST_PART", 40)
    return draws(3, first=100 * gemm.CHOICES.index(request.param))


def test_products_agree_with_numpy(gpu, seeds):
    for number in seeds:
        check_random_product(number, guarded_if_possible(gpu))


def test_convolutions_and_their_gradients_agree_with_pytorch(gpu, seeds):
    for number in seeds:
        rng, rank = np.random.default_rng(number), number % 3 + 1
        groups, inputs, outputs = (int(rng.choice(n)) for n in ([1, 2], [3, 9, 40], [8, 33, 140]))
        window, stride, dilation = (rng.integers(1, n, rank).tolist() for n in (4, 3, 3))
        sides = rng.integers(5, [300, 20, 9][rank - 1], rank)
        x = rng.normal(size=(2, *sides, groups * inputs)).astype("f4")
        x = np.moveaxis(x, -1, 1).copy("K" if rng.random() < 0.5 else "C")
        w = rng.normal(size=(groups * outputs, inputs, *window)).astype("f4")
        bias = rng.normal(size=len(w)).astype("f4")
        options = {"stride": stride, "padding": 1, "dilation": dilation, "groups": groups}

        def layer(x, w, bias, options=options):
            y, pull_back = sd.vjp(lambda x, w: sd.nn.conv(x, w, bias, **options), x, w)
            return y, *pull_back(y)

        leaves = [torch.tensor(each).double().requires_grad_() for each in (x, w, bias)]
        y = getattr(torch.nn.functional, f"conv{rank}d")(*leaves, **options)
        expected = y.detach(), *torch.autograd.grad(y, leaves[:2], y)
        results = run_compiled(layer, x, w, bias, device=guarded_if_possible(gpu))
        for ours, theirs in zip(results, expected, strict=True):
            tolerance = 2e-5 * float(theirs.abs().max())
            np.testing.assert_allclose(ours, theirs, atol=tolerance, err_msg=str(number))
