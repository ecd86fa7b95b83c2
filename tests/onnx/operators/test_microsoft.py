"""onnxruntime's forms of RMS normalisation, beside its own results."""

import numpy as np
import pytest

import strida as sd
from tests.support.onnx_cases import assert_close
from tests.support.onnx_models import assert_agrees, in_onnxruntime, node_model, normal

SKIP = "com.microsoft.SkipSimplifiedLayerNormalization"
X = normal(2, 3, 8) + 1


@pytest.mark.parametrize("axis", [-1, 1])
@pytest.mark.parametrize("outputs", [1, 2])
def test_simplified_layer_normalization(axis, outputs):
    feeds = {"x": X, "scale": normal(*X.shape[axis:])}
    model = node_model(
        "SimplifiedLayerNormalization", "x scale", feeds, outputs, axis=axis, epsilon=0.1
    )
    assert_agrees(model, list(feeds.values()))


@pytest.mark.parametrize("skip", [(2, 3, 8), (1, 3, 8), (3, 8)])
@pytest.mark.parametrize(("bias", "outputs"), [({}, 1), ({"bias": normal(8, seed=1)}, 4)])
def test_skip_simplified_layer_normalization(skip, bias, outputs):
    feeds = {"x": X, "skip": normal(*skip, seed=2), "gamma": normal(8)} | bias
    assert_agrees(node_model(SKIP, "x skip gamma bias", feeds, outputs), list(feeds.values()))


def test_the_statistics_of_float16_are_float32():
    feeds = {"x": np.float16(X), "skip": np.float16(X[::-1]), "gamma": np.float16(normal(8))}
    model = node_model(SKIP, "x skip gamma", feeds, 4)
    found = sd.onnx.InferenceSession(model).run(None, feeds)
    assert_close(found, in_onnxruntime(model, *feeds.values()), 2e-3, 2e-3)
