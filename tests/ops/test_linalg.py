"""Where a factorisation is not unique, its gradient is right or NaN."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import strida as sd

RNG = np.random.default_rng(3)
Q, P = (np.linalg.qr(RNG.normal(size=(n, n)))[0] for n in (4, 6))
WEIGHTS = RNG.normal(size=(4, 4))


def symmetric(*values):
    return (Q * values) @ Q.T


def tall(*values):
    return (P[:, :4] * values) @ Q.T


DEPENDENT = tall(4, 3, 2, 1) * [1, 1, 0, 1]


def differences(f, x, step=1e-6):
    steps = step * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([float(f(x + d) - f(x - d)) / (2 * step) for d in steps], x.shape)


def logarithm(x):
    values, vectors = sd.linalg.eigh((x + x.mT) / 2)
    return (vectors * sd.log(values)[..., None, :]) @ vectors.mT


def polar(x):
    u, _, vh = sd.linalg.svd(x, full_matrices=False)
    return sd.sum((u @ vh)[:4, :4] * WEIGHTS)


def of_exponential(x):
    values, vectors = sd.linalg.eigh(x)
    return sd.sum((vectors * sd.exp(values)) @ vectors.T * WEIGHTS.astype(x.dtype))


def of_top_pair(x):
    values, vectors = sd.linalg.eigh((x + x.T) / 2)
    return values[-1] / values.sum() * (vectors[:, -1] @ WEIGHTS[0]) ** 2


def of_top_triplet(x):
    u, values, vh = sd.linalg.svd(x)
    return values[0] * (u[:4, 0] @ WEIGHTS @ vh[0, :4])


def of_logarithm(x):
    return sd.sum(logarithm(x) * WEIGHTS)


@pytest.mark.parametrize("transform", [sd.grad, lambda f: sd.jit(sd.grad(f))], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("f", "x"),
    [
        (of_logarithm, np.diag([2.0, 5, 2, 3])),
        (of_logarithm, symmetric(2, 2, 3, 5)),  # Rounding parts the two values.
        (of_logarithm, symmetric(2, 2, 3, 5).astype("f4")),
        (lambda x: logarithm(x)[0, 1], np.diag([1.0, 1, 2, 3])),  # The vectors get a zero.
        (lambda x: sd.sum(logarithm(x) * (1 - np.eye(4))), np.diag([1.0, 1, 2, 3])),
        (of_exponential, symmetric(0, 0, 3, 5).astype("f4")),
        (lambda x: sd.linalg.eigh(x)[1][0, 1], np.diag([1.0, 1, 2])),
        (lambda x: sd.linalg.qr(x)[0][0, 3] ** 2, DEPENDENT),
        (polar, np.eye(4)),
        (polar, tall(4, 3, 3, 1)),
        (polar, tall(4, 3, 2, 0).T),
        (lambda x: sd.linalg.svd(x)[0][0, 5] ** 2, tall(4, 3, 2, 1)),
        (lambda x: sd.linalg.qr(x, mode="complete")[0][0, 5] ** 2, tall(4, 3, 2, 1)),
    ],
)
def test_a_gradient_through_undetermined_vectors_is_nan(f, x, transform):
    assert np.isnan(transform(f)(x)).all()


@pytest.mark.parametrize(
    ("f", "x"),
    [
        (lambda x: sd.sum(sd.exp(sd.linalg.eigh((x + x.T) / 2)[0])), np.diag([2.0, 0, 2, 0])),
        (lambda x: sd.sum(sd.linalg.svd(x)[1] ** 3), np.eye(6, 4)),
        (lambda x: sd.sum(sd.linalg.svd(x)[1] ** 2), np.zeros((2, 3))),
        (lambda x: sd.linalg.eigh((x + x.T) / 2)[1][0, -1] ** 2, symmetric(1, 1 + 1e-13, 2, 5)),
        (lambda x: sd.linalg.svd(x)[0][0, 0] ** 2, tall(5, 2, 1e-13, 1e-14)),
        (lambda x: sd.linalg.svd(x)[2][-1, 0] ** 2, tall(4, 3, 2, 0)),
        (lambda x: sd.linalg.svd(x)[0][0, -1] ** 2, symmetric(4, 3, 2, 0)),
        (of_logarithm, symmetric(2, 2 + 1e-6, 3, 5)),
        (lambda x: (sd.linalg.eigh((x + x.T) / 2)[1].T[2] @ Q[0, :3]) ** 2, np.diag([1.0, 1, 2])),
        (of_top_pair, np.diag([0.0, 1, 0, 2])),
        (of_top_triplet, np.eye(6, 4) * [0, 1, 1, 2]),
        (of_top_triplet, np.eye(4, 6) * [0, 1, 1, 2, 0, 0]),
        (lambda x: sd.linalg.svd(x)[2][-1, 0] ** 2, tall(4, 3, 2, 1)[:5].T),  # The null vector.
        (lambda x: sd.linalg.svd(x)[0][0, -1] ** 2, np.eye(5, 4)),
        (lambda x: sd.linalg.qr(x, mode="complete")[0][0, -1] ** 2, tall(4, 3, 2, 1)[:5]),
        (lambda x: sd.linalg.qr(x)[0][0, 1] ** 2, DEPENDENT),
    ],
)
def test_values_and_determined_vectors_keep_their_gradients(f, x):
    assert_allclose(sd.grad(f)(x), differences(f, x), atol=1e-6)


@pytest.mark.parametrize("transform", [sd.grad, lambda f: sd.jit(sd.grad(f))], ids=["eager", "jit"])
@pytest.mark.parametrize("largest", [1e3, 1e5])
def test_small_values_are_distinct_beside_a_large_one(largest, transform):
    samples = np.random.default_rng(0).normal(size=(500, 3)) * [largest, 1, 3]
    x, weights = np.cov(samples.T).astype("f4"), np.float32([1, 2, 3])

    def loss(vectors):
        return (vectors[:, 0] ** 2 * weights).sum()

    for f in (
        lambda x: loss(sd.linalg.eigh((x + x.T) / 2)[1]),
        lambda x: loss(sd.linalg.svd(x)[0][:, ::-1]),
    ):
        expected = differences(f, x.astype("f8"), step=1e-2)
        assert_allclose(transform(f)(x), expected, rtol=2e-2, atol=1e-4)


def test_a_repeated_value_spoils_only_its_own_matrix():
    usual = symmetric(1, 2, 3, 4)
    gradient = np.asarray(sd.grad(of_logarithm)(np.stack([usual, np.eye(4)])))
    assert_allclose(gradient[0], differences(of_logarithm, usual), atol=1e-6)
    assert np.isnan(gradient[1]).all()


@pytest.mark.parametrize("matrix", [lambda *values: np.diag(np.float64(values)), symmetric])
@pytest.mark.parametrize("values", [(1, 1, 1, 1), (4, 3, 2, 0), (4, 3, 0, 0), (2, 2, 1, 0)])
def test_the_second_derivative_of_a_determinant_is_right_or_nan(values, matrix):
    x = matrix(*values)
    found = sd.grad(lambda x: sd.sum(sd.grad(sd.linalg.det)(x) * WEIGHTS))(x)
    if len(set(values)) < 4 and 0 in values:
        assert np.isnan(found).all()
    else:
        slope = sd.grad(sd.linalg.det)
        assert_allclose(found, differences(lambda x: sd.sum(slope(x) * WEIGHTS), x), atol=1e-6)
