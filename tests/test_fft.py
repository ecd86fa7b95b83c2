import numpy as np
import pytest
from numpy.testing import assert_allclose

import strida as sd

X = np.random.default_rng(0).normal(size=(3, 4, 5))
ONE_AXIS = [{}, {"n": 7, "axis": 0, "norm": "ortho"}]
SEVERAL = [{}, {"s": (6, 3), "axes": (2, 0), "norm": "forward"}]

CALLS = [
    *[(n, X, o) for n in ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft") for o in ONE_AXIS],
    *[(n, X, o) for n in ("fftn", "ifftn", "rfftn", "irfftn") for o in SEVERAL],
    *[(n, X, {"axes": axes}) for n in ("fftshift", "ifftshift") for axes in (None, 2)],
    *[(n, 5, {"d": 0.1}) for n in ("fftfreq", "rfftfreq")],
]


@pytest.mark.parametrize(("name", "x", "options"), CALLS)
def test_results_agree_with_numpy(name, x, options):
    result, expected = (getattr(library.fft, name)(x, **options) for library in (sd, np))
    assert_allclose(np.asarray(result), expected, atol=1e-12, strict=True)


def test_a_transform_needs_points():
    with pytest.raises(sd.ShapeError, match="irfftn: it needs at least one point, but has 0"):
        sd.fft.irfftn(X[..., :1])
