import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist

import strida as sd
from strida.functions import distances

PEERS = {"euclidean": "euclidean", "manhattan": "cityblock", "cosine": "cosine", "dot": np.dot}


@pytest.mark.parametrize("metric", PEERS)
@pytest.mark.parametrize("dtype", [np.uint8, np.float64])
def test_distances_agree_with_scipy(metric, dtype, monkeypatch):
    monkeypatch.setattr(distances, "BLOCK_ELEMENTS", 64)
    x, y = np.random.default_rng(0).integers(256, size=(2, 2, 5, 3)).astype(dtype)
    rows = [array.transpose(1, 0, 2).reshape(5, 6).astype(float) for array in (x, y)]
    expected = cdist(*rows, PEERS[metric])
    assert_allclose(sd.pairwise_distance(x, y, metric, axes=(0, 2)), expected, strict=True)
    assert_allclose(sd.distance(x, y, metric, axes=(0, 2)), expected.diagonal(), strict=True)


def test_close_points_far_from_the_origin_keep_their_distance():
    points = np.float32([[1e4, 1e4], [1e4, 1e4 + 0.5]])
    assert sd.pairwise_distance(points, points).tolist() == [[0, 0.5], [0.5, 0]]
