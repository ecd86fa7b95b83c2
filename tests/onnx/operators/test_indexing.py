"""Scatters without a reduction, against plain loops."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import strida as sd
from tests.support.effort import draws
from tests.support.onnx_models import fed, model_of, normal


def scatter_model(node):
    return model_of(f"g (float[] x, int64[] i, float[] u) => (float[] y) {{ y = {node}(x, i, u) }}")


def assigned_in_order(x, places, updates):
    """`places` maps each position in the updates to one in x."""
    y = x.copy()
    for source, destination in places.items():
        y[destination] = updates[source]
    return y


@pytest.mark.parametrize("seed", draws(6))
def test_the_last_of_repeated_elements_wins(seed, device):
    rng = np.random.default_rng(seed)
    x, axis = normal(*rng.integers(1, 6, 3)), int(rng.integers(3))
    shape = [9 if n == axis else rng.integers(1, size + 1) for n, size in enumerate(x.shape)]
    # In column-major order, which must not change the winner.
    indices = np.asfortranarray(rng.integers(-x.shape[axis], x.shape[axis], shape))
    updates = np.asfortranarray(normal(*shape, seed=1))
    places = {at: (*at[:axis], indices[at], *at[axis + 1 :]) for at in np.ndindex(*shape)}
    model = scatter_model(f"ScatterElements<axis = {axis}>")
    (y,) = fed(sd.onnx.InferenceSession(model, device=device), [x, indices, updates])
    assert_array_equal(y, assigned_in_order(x, places, updates))


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("count", [0, 7])
def test_the_last_of_repeated_slices_wins(depth, count, device):
    x, indices = normal(2, 2, 19), np.random.default_rng(depth).integers(-2, 2, (3, count, depth))
    updates = normal(3, count, *x.shape[depth:], seed=1)
    places = {at: tuple(indices[at]) for at in np.ndindex(3, count)}
    session = sd.onnx.InferenceSession(scatter_model("ScatterND"), device=device)
    assert_array_equal(
        fed(session, [x, indices, updates])[0], assigned_in_order(x, places, updates)
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_only_what_survives_gets_a_gradient(compiled, device):
    model = sd.onnx.load(scatter_model("ScatterElements"))

    def loss(floats, indices, weights):
        return sd.sum(model.apply({}, floats | {"i": indices})[0] * weights)

    x, u, indices, weights = (
        sd.asarray(each, device=device)
        for each in (normal(4), normal(3), np.array([2, 0, -2]), np.float32([1, 2, 3, 4]))
    )
    gradient = sd.jit(sd.grad(loss)) if compiled else sd.grad(loss)
    found = gradient({"x": x, "u": u}, indices, weights)
    assert found["x"].tolist() == [0, 2, 0, 4]
    assert found["u"].tolist() == [0, 1, 3]


def test_updates_of_another_shape_are_refused():
    session = sd.onnx.InferenceSession(scatter_model("ScatterND"))
    with pytest.raises(sd.ShapeError, match=r"must have \(2, 3\)"):
        fed(session, [normal(4, 3), np.array([[0], [1]]), normal(1, 3)])
