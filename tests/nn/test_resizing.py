"""`nn.resize` with symbolic extents."""

import numpy as np
import pytest

import strida as sd
from tests.support.dynamic import counting
from tests.support.onnx_models import normal

TARGETS = {
    "scale": lambda x: {"scale": (0.6, 2.5)},
    "size": lambda x: {"size": (9, 11)},
    "size from the shape": lambda x: {"size": (x.shape[2] + 3, x.shape[3] + 1)},
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "options",
    [
        {"mode": "nearest"},
        {"mode": "linear"},
        {"mode": "linear", "align_corners": True},
        {"mode": "cubic"},
        {"mode": "cubic", "antialias": True},
    ],
    ids=str,
)
def test_one_trace_resizes_every_shape(target, options):
    def resized(x):
        return sd.nn.resize(x, **TARGETS[target](x), **options)

    images = [normal(2, 3, *extents) for extents in [(14, 21), (30, 37), (21, 26), (47, 58)]]
    expected, once = list(map(resized, images)), sd.jit(resized, dynamic=True)
    with counting() as counts:
        for x, y in zip(images, expected, strict=True):
            np.testing.assert_allclose(once(x), y, rtol=0, atol=1e-6 * ("antialias" in options))
    assert counts["traces"] == 1
