import numpy as np
import pytest

from strida.kernel import maths
from strida.kernel.control import loop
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
