"""Products and convolutions on each shape of tile."""

from collections import Counter

import numpy as np
import pytest
import torch

import strida as sd
from strida.backends.gpu.codegen.calling import build_kernel
from strida.backends.gpu.kernels import convolution, gemm, matmul
from strida.core.spec import Spec, Strided
from strida.ops.attributes import NO_ATTRIBUTES
from strida.ops.convolution import Convolution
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


def work_of_main_loop(launch):
    """A thread's multiply-adds, and the elements that it loads from each kind of memory."""
    (kernel,) = build_kernel(launch).module.procedures.values()
    main = next(each for each in kernel.body if each.op == "loop")
    work = Counter()
    for statement in main.bodies[0]:
        source = statement
        while source.operands and statement.op == "load":
            source = source.operands[0]
        work[source.op] += statement.type.lanes
    return work["multiply_add"], work["buffer"], work["shared"]


def resnet50_layers():
    """Inputs, outputs, window, stride and the side of x."""
    yield from [(3, 64, 7, 2, 224), (64, 64, 1, 1, 56)]
    for width, side in [(64, 56), (128, 28), (256, 14), (512, 7)]:
        yield from [(4 * width, width, 1, 1, side), (width, 4 * width, 1, 1, side)]
        yield width, width, 3, 1, side
        if width > 64:
            yield from [(2 * width, width, 1, 1, 2 * side), (width, width, 3, 2, 2 * side)]
            yield 2 * width, 4 * width, 1, 2, 2 * side


def test_resnet50_at_batch_32_and_a_large_product_reuse_what_they_load():
    def dense(*shape, order=(0, 2, 3, 1)):
        return Strided.dense(Spec(shape, sd.float32), order)

    square = dense(1024, 1024, order=(0, 1))
    launches = matmul.plan([square, square], [square], NO_ATTRIBUTES)
    for inputs, outputs, window, stride, side in resnet50_layers():
        x, w = dense(32, inputs, side, side), dense(outputs, inputs, window, window)
        options = Convolution((stride,) * 2, ((window // 2,) * 2,) * 2, (1, 1))
        y = dense(32, outputs, side // stride, side // stride)
        launches += convolution.plan([x, w], [y], options)
    for launch in launches:
        multiply_adds, from_global, from_shared = work_of_main_loop(launch)
        assert multiply_adds >= 32 * from_global > 0 and multiply_adds >= 4 * from_shared > 0
