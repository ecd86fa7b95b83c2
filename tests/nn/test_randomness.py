import numpy as np
import pytest

import strida as sd

ONES = np.ones((300, 400), np.float32)


def kept(seed, p=0.5, x=ONES):
    return np.asarray(sd.nn.dropout(x, p, seed=seed)) != 0


@pytest.mark.parametrize("p", [0.01, 0.3, 0.9])
def test_dropout_keeps_its_share_and_the_mean(p):
    y = np.asarray(sd.nn.dropout(ONES, p, seed=1))
    assert set(np.unique(y)) == {0, np.float32(1 / (1 - p))}
    assert abs((y == 0).mean() - p) < 4 * np.sqrt(p * (1 - p) / y.size)


def test_masks_are_unrelated_to_each_other_and_to_themselves():
    seeds = [0, 1, 2, -1, 2**32, 2**63, (0, 0), (0, 1), (1, 0)]
    masks = np.array([kept(seed) for seed in seeds])
    shifted = [np.roll(masks[0], steps) for steps in (1, 2, 16, 400)]
    correlations = np.corrcoef(np.reshape([*masks, *shifted], (-1, ONES.size)))
    assert np.abs(correlations - np.eye(len(correlations))).max() < 4.5 / np.sqrt(ONES.size)


def test_a_seed_gives_one_mask_however_it_is_run(device):
    expected, x = np.where(kept((7, 3)), np.float32(2), 0), sd.asarray(ONES, device=device)

    def dropped(x, step):
        return sd.nn.dropout(x, 0.5, seed=(step, 3))

    gradient = sd.grad(lambda x, step: sd.sum(dropped(x, step)))
    for call in (dropped, sd.jit(dropped), gradient, sd.jit(gradient)):
        for step in (7, np.int32(7)):
            np.testing.assert_array_equal(call(x, step), expected)
    np.testing.assert_array_equal(sd.jit(lambda x: dropped(x, 7))(x), expected)
    np.testing.assert_array_equal(dropped(np.asfortranarray(ONES), 7), expected)


def test_the_ends_of_the_range():
    assert kept(0, p=0).all() and not kept(0, p=1).any()
    assert np.asarray(sd.nn.dropout(ONES, 0.9, seed=0, training=False)).all()
    assert sd.nn.dropout(ONES.astype("f2"), 0.5, seed=0).dtype == sd.float16


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sd.nn.dropout(ONES, 1.5, seed=0), "dropout: p must be a number from 0 to 1"),
        (lambda: sd.nn.dropout(ONES, 0.5, seed=0.5), "dropout: a seed is an int"),
        (lambda: sd.nn.dropout(ONES, 0.5, seed=None), "dropout: a seed is an int"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(sd.StridaError, match=message):
        call()
