import numpy as np
import pytest

import strida as sd


@pytest.mark.parametrize(
    "shape", [(2, 12, 5), (1, 24, 5, 1), (120,), (2, 1, 3, 20), (6, 20), (4, 30), (2, 2, 6, 5, 1)]
)
def test_a_reshape_that_copies_keeps_the_values(shape):
    x = np.arange(120).reshape(2, 5, 4, 3).transpose(0, 3, 2, 1)
    for given in (x, x[::-1], np.broadcast_to(x[:, :1], x.shape)):
        assert sd.jit(lambda x: x.reshape(shape))(given).tolist() == given.reshape(shape).tolist()


def test_channels_stay_last_through_a_shuffle():
    x = np.ones((2, 5, 4, 3)).transpose(0, 3, 2, 1)
    assert sd.jit(lambda x: x.reshape(2, 12, 5))(x).strides == (60, 1, 12)
