"""The tiles that tuning may try."""

import numpy as np
import pytest

from strida.backends.gpu.codegen.calling import build_kernel
from strida.backends.gpu.kernels.table import KERNELS
from strida.core.spec import Spec, Strided
from strida.ops.attributes import NO_ATTRIBUTES
from strida.ops.convolution import Convolution, WeightGradient
from tests.support.gpus import LARGE_GPU


def shared_bytes(launch):
    (kernel,) = build_kernel(launch).module.procedures.values()
    return sum(each.detail.bytes for each in kernel.body if each.op == "shared")


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
@pytest.mark.parametrize("operator", ["matmul", "conv", "conv_weight_grad"])
def test_every_choice_fits_the_shared_memory_of_any_gpu(operator, dtype):
    x = Strided.dense(Spec((64, 64, 64, 64), np.dtype(dtype)), (0, 1, 2, 3))
    w = Strided.dense(Spec((64, 64, 1, 1), x.dtype), (0, 1, 2, 3))
    convolution = Convolution((1, 1), ((0, 0), (0, 0)), (1, 1))
    problem = {
        "matmul": ([x, x], [x], NO_ATTRIBUTES),
        "conv": ([x, w], [x], convolution),
        "conv_weight_grad": ([x, x], [w], WeightGradient((1, 1), *convolution)),
    }[operator]
    plan, choices = KERNELS[operator]
    for choice in choices:
        assert 0 < max(map(shared_bytes, plan(LARGE_GPU, *problem, choice))) <= 32 * 2**10
