import itertools

import numpy as np
import pytest

import strida as sd
from strida.core.spec import Spec, Strided


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_dense_strides_and_memory_order_are_inverses(order):
    dense = Strided.dense(Spec((2, 3, 4), sd.int16), order)
    array = np.zeros([dense.shape[axis] for axis in order], np.int16).transpose(np.argsort(order))
    assert dense == Strided.of(array)
    assert dense.memory_order() == order


def test_reversed_and_broadcast_axes_keep_their_place():
    assert Strided((2, 3, 4), sd.int8, (0, -4, 1)).memory_order() == (0, 1, 2)


def test_no_real_overlap_is_missed():
    for strides in itertools.product(range(-4, 5), repeat=2):
        offsets = {np.dot(position, strides) for position in np.ndindex(2, 3)}
        assert len(offsets) == 6 or Strided((2, 3), sd.int8, strides).may_overlap_itself()


def test_slices_do_not_overlap_themselves():
    assert not Strided.of(np.zeros((4, 7))[::-1, ::2].T).may_overlap_itself()
