import tracemalloc

import numpy as np
import pytest

import strida as sd

VIEWS = {
    "slice": lambda x: x[1:, ::-2, None],
    "reshape": lambda x: sd.reshape(x, (-1, 8)),
    "reshape of a strided part": lambda x: sd.reshape(x[:, ::2], (32, 32, -1), copy=False),
    "T": lambda x: x.T,
    "mT": lambda x: x.mT,
    "permute_dims": lambda x: sd.permute_dims(x, [1, 0]),
    "moveaxis": lambda x: sd.moveaxis(x, 0, -1),
    "squeeze": lambda x: sd.squeeze(sd.expand_dims(x, axis=(0, -1)), axis=0),
    "flip": sd.flip,
    "broadcast_to": lambda x: sd.broadcast_to(x, (9, *x.shape)),
    "broadcast_along": lambda x: sd.broadcast_along(x, (1024, 9, 1024), axes=(2, 0)),
    "main_diagonal": lambda x: sd.main_diagonal(x, form="row"),
    "diagonal": lambda x: sd.linalg.diagonal(x, offset=1),
    "subtensors": lambda x: x.subtensors((0,))[-1],
    "unstack": lambda x: sd.unstack(x[:2])[1],
}


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_allocates_no_data(name):
    x = sd.zeros((1024, 1024))
    VIEWS[name](x)
    tracemalloc.start()
    view = VIEWS[name](x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4096
    assert view.is_view and not x.is_view
    assert np.shares_memory(np.asarray(view), np.asarray(x))


def test_reshape_copies_only_when_it_must_or_is_told_to():
    x = sd.reshape(sd.arange(6), (2, 3))
    for copied in (sd.reshape(x.T, -1), sd.reshape(x, -1, copy=True)):
        assert not copied.is_view
        assert not np.shares_memory(np.asarray(copied), np.asarray(x))
    with pytest.raises(sd.ArgumentError, match=r"reshape: copy=False, but shape \(3, 2\)"):
        sd.reshape(x.T, -1, copy=False)


def test_broadcast_along_follows_the_order_of_the_axes():
    v = sd.reshape(sd.arange(6), (3, 2))
    laid = sd.broadcast_along(v, (2, 4, 3), axes=(2, 0))
    assert laid[:, 3].tolist() == [[0, 2, 4], [1, 3, 5]]


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("shape", [(2, 3), (1, 3), (3, 1), (2, 1, 3)])
def test_the_order_is_the_one_that_was_asked_for(order, shape):
    x = sd.zeros(shape, order=order)
    assert x.order == sd.ones(shape).copy(order=order).order == sd.zeros_like(x).order == order
