"""Each family of CUDA kernels compiles. This needs no GPU."""

import re

import numpy as np
import pytest

import strida as sd
from strida.backends.gpu.codegen import nvrtc
from strida.compiler.pipeline import CompiledFunction
from strida.compiler.single import compile_kernel
from strida.core import dtypes
from strida.ops.elementwise import BINARY, UNARY
from tests.support.gpus import CompilingCuda, merged
from tests.support.graphs import traced
from tests.support.problems import random_problem

pytestmark = pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])


def compile_for(device, f, *arrays):
    CompiledFunction(traced(f, *arrays), device, optimize=True, tune=False).for_inputs(arrays)


def assert_nothing_spills(device):
    assert device.logs
    for log in device.logs:
        assert re.findall(r"(\d+) bytes (?:stack frame|spill \w+)", log) == ["0"] * 3, log


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.slow
def test_the_pooling_layers_of_networks_spill_no_registers(architecture, dtype):
    device, x = CompilingCuda(architecture), np.empty((2, 64, 64, 64), dtype)

    def layers(x):
        results = []
        for pool, window, stride in [(sd.max_pool, 3, 2), (sd.max_pool, 5, 1), (sd.avg_pool, 3, 1)]:
            options = {"window": window, "stride": stride, "padding": window // 2}
            y = pool(x, **options)
            results += [y, getattr(sd, f"{pool.__name__}_grad")(x, y, **options)]
        return [*results, sd.adaptive_avg_pool(x, 1), sd.max_pool(x, 2, return_indices=True)]

    for order in [(0, 1, 2, 3), (0, 3, 1, 2)]:
        compile_for(device, layers, x.transpose(order))
    assert_nothing_spills(device)


@pytest.mark.slow
def test_random_pooling_spills_no_registers(architecture):
    device, first = CompilingCuda(architecture), int(architecture[-2:]) * 100
    for number in range(first, first + 24):
        problem = random_problem(number, backward=number % 2)
        compile_kernel(device, problem.operator, *problem.strided(), problem.attributes)
    assert_nothing_spills(device)


@pytest.mark.slow
def test_products_and_convolutions_spill_no_registers(architecture):
    def layers(x, narrow, wide):
        def network(x, narrow, wide):
            y = sd.nn.relu(sd.nn.conv(x, narrow, padding=1))
            return sd.sum(sd.nn.conv(y, wide).reshape(-1, 1024) @ wide.reshape(1024, 16))

        return sd.value_and_grad(network, (1, 2))(x, narrow, wide)

    shapes = (32, 64, 32, 32), (64, 64, 3, 3), (256, 64, 1, 1)
    compile_for(device := CompilingCuda(architecture), layers, *(np.empty(n, "f4") for n in shapes))
    assert_nothing_spills(device)


def elementwise_results(*operands):
    for name in sorted(UNARY | BINARY):
        try:
            yield getattr(sd, name)(*operands[: 1 + (name in BINARY)])
        except (AttributeError, sd.DTypeError):
            continue


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int8", "uint64"])
@pytest.mark.slow
def test_the_other_families_compile(architecture, dtype):
    def everything(x, indices):
        results = [x @ x + 1, x[indices[0]], sd.sum(x), sd.argmax(x, axis=1), sd.max(x, axis=0)]
        results.append(sd.max_unpool(x, indices, 5000, layout="CL"))
        if dtypes.is_float(x.dtype):
            results.append(sd.nn.conv(x[None], x[:4, :, None], padding=1))
            results.append(sd.grad(lambda x: sd.sum(x[indices[0]]))(x))
        return results + merged(elementwise_results(x[0, :3], x[1, :3]), indices[0, :3])

    device, shape = CompilingCuda(architecture), (2048, 2048)
    compile_for(device, everything, np.empty(shape, dtypes.as_dtype(dtype)), np.empty(shape, int))
    assert len(device.logs) >= 10


def test_it_knows_what_it_can_compile_for(architecture):
    assert architecture in nvrtc.architectures() and "sm_30" not in nvrtc.architectures()


def test_a_mistake_is_reported_with_the_compilers_words(architecture):
    with pytest.raises(
        sd.DeviceError, match=f"(?s)cannot compile a kernel for {architecture}.*undefined"
    ):
        nvrtc.compile_source("__global__ void k() { missing(); }", architecture)
