"""Each family of CUDA kernels compiles. This needs no GPU."""

import re

import numpy as np
import pytest

import strida as sd
from strida.backends.gpu.codegen import nvrtc
from strida.compiler.pipeline import CompiledFunction
from strida.compiler.single import compile_kernel
from strida.core import dtypes
from strida.ops.attributes import NO_ATTRIBUTES
from strida.ops.elementwise import BINARY, UNARY
from strida.ops.quantised import Blocks
from strida.tensor.dispatch import emit
from tests.support.attention import attention
from tests.support.gpus import merged
from tests.support.graphs import traced
from tests.support.nvrtc import CompilingCuda
from tests.support.problems import random_problem

pytestmark = pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])


def compile_for(device, f, *arrays):
    CompiledFunction(traced(f, *arrays), device, optimize=True, tune=False).for_inputs(arrays)


def assert_nothing_spills(device):
    assert device.logs
    for log in device.logs:
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
        # CUDA's own float64 sine has an array for huge arguments.
        assert " 0 bytes stack frame" in log.split("Used")[0] or "trig_reduction" in log, log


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


@pytest.mark.slow
def test_attention_and_narrow_products_spill_no_registers(architecture):
    def layers(x, mask, levels, scales):
        results = [attention(x[..., :n], x[..., :n], x[..., :n], mask) for n in (64, 128)]
        zeros = levels[: len(scales)]
        for rows in (x, x[0, :1], x[0, :3]):
            blocks = Blocks(4, 32)
            results.append(emit("matmul_dequantized", [rows, levels[:64], scales, zeros], blocks))
            operands = [rows.astype("uint8"), levels, zeros[0, 0], zeros[0]]
            results.append(emit("matmul_integer", operands, NO_ATTRIBUTES))
        return results

    arrays = np.empty((8, 512, 128), "f4"), np.empty((512, 512), bool)
    arrays += np.empty((128, 1024), "u1"), np.empty((4, 1024), "f4")
    compile_for(device := CompilingCuda(architecture), layers, *arrays)
    assert_nothing_spills(device)


@pytest.mark.slow
def test_narrow_convolutions_and_sorting_spill_no_registers(architecture):
    def layers(x, w):
        def network(x, w):
            y = sd.nn.silu(sd.nn.conv(x, w, padding=3, stride=2, groups=64))
            y = sd.nn.conv(y, w[:, :, :3, :3].reshape(32, 2, 3, 3), groups=32)
            return sd.sum(sd.median_pool(y, 3))

        return sd.value_and_grad(network, (0, 1))(x, w), sd.mode_pool(x.astype("uint8"), 2)

    x = np.empty((8, 56, 56, 64), "f4").transpose(0, 3, 1, 2)
    compile_for(device := CompilingCuda(architecture), layers, x, np.empty((64, 1, 7, 7), "f4"))
    assert_nothing_spills(device)


def elementwise_results(*operands):
    for name in sorted(UNARY | BINARY):
        try:
            yield getattr(sd, name)(*operands[: 1 + (name in BINARY)])
        except (AttributeError, sd.DTypeError):
            continue


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16", "int8", "uint64"])
@pytest.mark.slow
def test_the_other_families_spill_no_registers(architecture, dtype):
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
    assert_nothing_spills(device)


def test_it_knows_what_it_can_compile_for(architecture):
    assert architecture in nvrtc.architectures() and "sm_30" not in nvrtc.architectures()


def test_a_mistake_is_reported_with_the_compilers_words(architecture):
    with pytest.raises(
        sd.DeviceError, match=f"(?s)cannot compile a kernel for {architecture}.*undefined"
    ):
        nvrtc.compile_source("__global__ void k() { missing(); }", architecture)
