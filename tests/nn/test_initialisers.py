import numpy as np
import pytest
import torch

import strida as sd


@pytest.mark.parametrize(
    "name", ["kaiming_normal", "kaiming_uniform", "xavier_normal", "xavier_uniform"]
)
def test_initial_weights_spread_as_pytorchs(name):
    shape, draw = (200, 50, 3, 2), getattr(sd.nn, name)
    ours, theirs = (
        np.asarray(draw(shape, seed=1)),
        getattr(torch.nn.init, f"{name}_")(torch.empty(shape)),
    )
    assert ours.dtype == np.float32
    levels = [0.02, 0.2, 0.5, 0.8, 0.98]
    np.testing.assert_allclose(
        np.quantile(ours, levels), np.quantile(theirs, levels), atol=ours.std() / 10
    )
    assert np.array_equal(ours, draw(shape, seed=1)) and not np.array_equal(
        ours, draw(shape, seed=2)
    )


def test_seeds_that_numpy_would_confuse_give_different_weights():
    seeds = [5, (5, 0), 2**32, (0, 1), 0, (0, 0)]
    assert len({sd.nn.kaiming_normal((1, 1), seed=seed).item() for seed in seeds}) == len(seeds)


def test_weights_need_two_axes():
    with pytest.raises(sd.ShapeError, match="kaiming_normal: weights are O, I"):
        sd.nn.kaiming_normal((3,), seed=0)
