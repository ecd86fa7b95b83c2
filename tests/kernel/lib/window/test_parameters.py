"""`nodata` and `p` reach a kernel at run time, bit for bit."""

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu.codegen import target
from strida.backends.cpu.kernels import kernel_for
from strida.backends.gpu.kernels.table import KERNELS as GPU_KERNELS
from strida.backends.gpu.target import GpuTarget
from strida.core.spec import Strided
from strida.ops.pooling.attributes import Pooling

X, Y = (Strided.of(np.empty((1, 2, side, side), np.float32)) for side in (8, 4))


def configs(operator, pooling):
    """Of the CPU's launches, and of a GPU's."""
    inputs = {"median_pool_grad": [X, Y, Y]}.get(operator, [X, Y] if "grad" in operator else [X])
    problem = inputs, [X if "grad" in operator else Y], pooling
    launches = kernel_for(operator).plan(target.host(), *problem)
    launches += GPU_KERNELS[operator].plan(GpuTarget(multiprocessors=1), *problem)
    return tuple((launch.config, launch.index_type) for launch in launches)


@pytest.mark.parametrize("suffix", ["", "_grad"])
@pytest.mark.parametrize("reducer", ["max", "avg", "sum", "lp", "median"])
def test_values_share_kernels(reducer, suffix):
    operator, config = f"{reducer}_pool{suffix}", sd.PoolConfig(2)
    values = [(1.25, 2.5), (-9999.0, 0.7), (1e30, 5.125)]
    assert (
        len({configs(operator, Pooling(reducer, config, nodata, p=p)) for nodata, p in values}) == 1
    )
    assert len({configs(operator, Pooling(reducer, config, float("nan"))) for _ in range(2)}) == 1


@pytest.mark.parametrize(
    ("dtype", "missing"),
    [
        ("int8", [-127, 100]),
        ("uint32", [2**32 - 2, 2**31]),
        ("int64", [-(2**63) + 1, 2**53 + 1, 2**31, -2]),
        ("uint64", [2**64 - 2, 2**63 + 1]),
        ("float16", [-1000.0, 0.5]),
        ("float64", [0.1, -1e300, 5e-324, -np.inf]),
    ],
)
def test_a_neighbour_of_nodata_is_not_missing(device, dtype, missing):
    for nodata in missing:
        gap = np.array(nodata, dtype)
        near = np.nextafter(gap, np.array(9, dtype)) if gap.dtype.kind == "f" else gap + 1
        x = sd.asarray(np.array([[[gap, near, gap, gap]]], dtype), device=device)
        for pool in (sd.min_pool, sd.median_pool):
            assert pool(x, 2, nodata=nodata).tolist() == [[[near.item(), nodata]]]


def test_norms_and_their_gradients_follow_p_and_nodata(device):
    x = np.random.default_rng(0).normal(size=(1, 2, 12)).astype(np.float32)
    for p, nodata in [(2.5, 7.0), (1.3, -3.0), (5.75, 0.25)]:
        x[..., ::3] = nodata
        present = np.where(x == nodata, 0, x).astype(np.float64).reshape(1, 2, 4, 3)
        norms = (abs(present) ** p).sum(-1, keepdims=True) ** (1 / p)
        slopes = np.sign(present) * (abs(present) / norms) ** (p - 1)
        given = sd.asarray(x, device=device)
        y = sd.lp_pool(given, 3, p=p, nodata=nodata)
        dx = sd.lp_pool_grad(given, sd.ones_like(y), 3, p=p, nodata=nodata)
        np.testing.assert_allclose(y, norms[..., 0], rtol=1e-6)
        np.testing.assert_allclose(dx, slopes.reshape(x.shape), rtol=1e-6)
