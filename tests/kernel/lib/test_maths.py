import numpy as np
import pytest
from scipy import special

from strida.kernel.lang.control import loop
from strida.kernel.lib import maths
from tests.support.kernels import run

RANDOM = np.random.default_rng(0)
MAGNITUDES = np.concatenate(
    [
        [0, 5e-324, 1, np.inf, np.nan, 1.7e308],
        10 ** RANDOM.uniform(-320, 308, 506),
        RANDOM.uniform(0.5, 2, 512),
    ]
)
EXPONENTS = np.concatenate(
    [[-np.inf, np.inf, np.nan, 0, 1024, -1074], RANDOM.uniform(-1020, 1023, 1018)]
)


def mapped(function, x):
    def body(source, result):
        with loop(0, len(x), 4) as n:
            (result + n).store(function((source + n).load(4)))

    result = np.empty_like(x)
    run(body, x, result)
    return result


@np.errstate(all="ignore")
def test_log2():
    np.testing.assert_allclose(mapped(maths.log2, MAGNITUDES), np.log2(MAGNITUDES), 1e-15)


@np.errstate(all="ignore")
def test_exp2():
    np.testing.assert_allclose(mapped(maths.exp2, EXPONENTS), np.exp2(EXPONENTS), 1e-15)


@pytest.mark.parametrize("p", [-0.3, 0, 0.5, 1, 2, 2.5, 7, 30])
@np.errstate(all="ignore")
def test_power(p):
    result = mapped(lambda x: maths.power(x, p), MAGNITUDES)
    np.testing.assert_allclose(result, MAGNITUDES**p, rtol=2e-13, atol=1e-320)


def spread_over_the_range(dtype):
    """Every binade, densely where results change most, and the edges."""
    info, rng = np.finfo(dtype), np.random.default_rng(0)
    top, bottom = np.log(info.max), np.log(info.smallest_subnormal)
    edges = [0, np.inf, np.nan, 1, info.max, info.tiny, info.smallest_subnormal, top, -bottom]
    magnitudes = np.concatenate(
        [
            edges,
            np.exp(rng.uniform(bottom, top - 1, 20_000 - len(edges))),
            rng.uniform(0, 7, 20_000),
            rng.uniform(0, 1.1 * -bottom, 20_000),
            1 + rng.normal(0, 1e-4, 2_000),
        ]
    ).astype(dtype)
    return np.concatenate([magnitudes, -magnitudes])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "log2", "tanh", "erf"])
@np.errstate(all="ignore")
def test_each_function_is_within_three_units_in_the_last_place(name, dtype):
    x = spread_over_the_range(dtype)
    exact = special.erf(x.astype(float)) if name == "erf" else getattr(np, name)(np.longdouble(x))
    result, rounded = mapped(getattr(maths, name), x), exact.astype(dtype)
    is_limit = ~np.isfinite(rounded) | (exact == 0)
    np.testing.assert_array_equal(result[is_limit], rounded[is_limit])
    assert (np.signbit(result) == np.signbit(rounded))[~np.isnan(rounded)].all()
    errors = np.abs(result - exact) / np.spacing(np.abs(rounded) * dtype(1 - 1e-7))
    assert errors[~is_limit].max() <= 3, x[~is_limit][errors[~is_limit].argmax()]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_activations(dtype):
    x, info = spread_over_the_range(dtype), np.finfo(dtype)
    exact = special.expit(x.astype(float))
    np.testing.assert_allclose(mapped(maths.sigmoid, x), exact, 3 * info.eps, 2 * info.tiny)
    exact = special.ndtr(x.astype(float))
    np.testing.assert_allclose(mapped(maths.normal_cdf, x), exact, 0, 2 * info.eps)
