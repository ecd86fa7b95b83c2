"""The planners of forward and backward kernels, on a stream of shapes."""

import numpy as np
import pytest

import strida as sd
from strida import nn
from tests.support.dynamic import counting, guarded_memory
from tests.support.onnx_models import normal

# A function of weights and an image of 16 channels, and the weights' shape.
LAYERS = {
    "max pooling": (lambda w, x: sd.max_pool(x * w, 3, stride=2, padding=1), (1,)),
    "average pooling": (lambda w, x: sd.avg_pool(x * w, 3, stride=1, padding=1), (1,)),
    "wide max pooling": (lambda w, x: sd.max_pool(x * w, 9, stride=1, padding=4), (1,)),
    "global pooling": (lambda w, x: sd.adaptive_max_pool(x * w, 1), (1,)),
    "convolution": (lambda w, x: nn.conv(x, w, padding=1), (16, 16, 3, 3)),
    "depthwise convolution": (lambda w, x: nn.conv(x, w, padding=1, groups=16), (16, 1, 3, 3)),
    "gather": (lambda w, x: w[(abs(x[:, 0]) * 3).astype(sd.int64)], (64, 8)),
}


@pytest.mark.slow
@pytest.mark.parametrize("has_channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_gradients_settle_after_a_few_lowerings(name, has_channels_last):
    (layer, shape), rng = LAYERS[name], np.random.default_rng(0)
    gradients = sd.grad(lambda w, x: sd.sum(layer(w, x) ** 2), argnums=(0, 1))
    dynamic, per_shape, w = sd.jit(gradients, dynamic=True), sd.jit(gradients), normal(*shape)
    images = [normal(2, *map(int, rng.integers(17, 100, 2)), 16) for _ in range(30)]
    images = [np.moveaxis(x, -1, 1) for x in images]
    images = images if has_channels_last else list(map(np.ascontiguousarray, images))
    with counting() as counts, guarded_memory():
        results = [dynamic(w, x) for x in images]
    assert counts["traces"] == 1
    assert counts["lowerings"] <= 12
    for x, result in zip(images[::6], results[::6], strict=True):
        for pair in zip(result, per_shape(w, x), strict=True):
            np.testing.assert_array_equal(*pair)
