"""Global pooling of few planes is cut into parts, for threads to share."""

import random

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.codegen import target
from strida.backends.cpu.device import CpuDevice
from strida.ops.pooling.attributes import Pooling
from tests.support.problems import placed, random_values, run_launches

POOLINGS = [
    ("max", {"return_indices": True}),
    ("min", {"nodata": 1}),
    ("avg", {}),
    ("avg", {"nodata": 0}),
    ("sum", {}),
    ("lp", {"p": 2.5}),
]
SHAPES = {"HW": (301, 257), "L": (70_001,), "HWC": (263, 250, 3), "NDHWC": (1, 3, 150, 151, 12)}


def global_problem(layout, reducer, options, dtype, suffix=""):
    rng, shape = random.Random(f"{layout} {reducer} {dtype}"), SHAPES[layout]
    window = [size for size, letter in zip(shape, layout, strict=True) if letter in "DHWL"]
    pooling = Pooling(reducer, sd.PoolConfig(window, layout=layout), **options)
    shapes = [shape, pooling.geometry(shape).output_shape][: 1 + bool(suffix)]
    values = [random_values(rng, each, np.dtype(dtype)) for each in shapes]
    return placed(random.Random(0), f"{reducer}_pool{suffix}", pooling, values)


@pytest.mark.parametrize("layout", SHAPES)
@pytest.mark.parametrize(("reducer", "options"), POOLINGS)
def test_parts_agree_with_the_reference(layout, reducer, options):
    dtype = "uint8" if layout == "HWC" else "float32"
    problem = global_problem(layout, reducer, options, dtype)
    launches = problem.launches(target.host())
    assert [type(each.config.schedule).__name__ for each in launches] == ["Parts", "Merged"]
    assert launches[0].chunks > 1
    problem.run(target.host())
    problem.check()


@pytest.mark.parametrize("layout", SHAPES)
def test_the_gradient_of_a_mean_has_many_tiles(layout):
    problem = global_problem(layout, "avg", {}, "float32", "_grad")
    assert problem.launches(target.host())[0].chunks > 1
    problem.run(target.host())
    problem.check()


def test_threads_do_not_change_the_result():
    problem, results = global_problem("HW", "sum", {}, "float64"), set()
    problem.inputs[0] = np.random.default_rng(0).normal(size=SHAPES["HW"])
    for threads in (1, 2, 3):
        arrays = problem.inputs + problem.outputs
        run_launches(problem.launches(target.host()), arrays, CpuDevice(threads=threads))
        results.add(problem.outputs[0].item())
    assert len(results) == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("channels", [1, 3, 12])
def test_fused_computations_run_in_their_own_launch(dynamic, channels):
    pool = sd.jit(lambda x, w: sd.adaptive_avg_pool(abs(x) * w, 1) * w + 1, dynamic=dynamic)
    w = np.arange(1, channels + 1, dtype=np.float32).reshape(-1, 1, 1)
    for side in (300, 20, 333):
        x = np.random.default_rng(side).normal(size=(1, side, side, channels)).astype(np.float32)
        x = np.moveaxis(x, -1, 1)
        expected = (abs(x) * w).mean((2, 3), np.float64, keepdims=True) * w + 1
        np.testing.assert_allclose(pool(x, w), expected, rtol=1e-6)
