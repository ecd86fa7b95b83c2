"""Which integers of a call become symbols."""

from strida.core.dims import Dim
from strida.core.dims.signature import Signature


def test_a_symbol_for_each_label_and_value():
    signature = Signature()
    first, second = signature.add((5, 5, 7), ["n", "t", "n"]), signature.add((5,), ["n"])
    assert second[0] is first[0]
    assert [(str(x), x.value) for x in first] == [("n", 5), ("t", 5), ("n_", 7)]


def test_small_and_unlabelled_extents_stay_numbers():
    row = Signature().add((0, 1, 2, 9), ["a", "b", "c", None])
    assert list(map(type, row)) == [int, int, Dim, int]
