import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import strida as sd
from tests.support.keys import random_key


def random_view(rng, ours, theirs):
    """The same random view of both."""
    ndim, kind = theirs.ndim, rng.integers(7)
    if kind == 0:
        axes = tuple(map(int, rng.permutation(ndim)))
        return sd.permute_dims(ours, axes), theirs.transpose(axes)
    if kind == 1 and ndim:
        axis = int(rng.integers(-ndim, ndim))
        return sd.flip(ours, axis=axis), np.flip(theirs, axis)
    if kind == 2 and theirs.size:
        rows = int(rng.choice([n for n in range(1, theirs.size + 1) if theirs.size % n == 0]))
        return sd.reshape(ours, (rows, -1)), theirs.reshape(rows, -1)
    if kind == 3 and ndim < 5:
        axis = int(rng.integers(-ndim - 1, ndim + 1))
        return sd.expand_dims(ours, axis=axis), np.expand_dims(theirs, axis)
    if kind == 4 and ndim > 1 and theirs.shape[-1] == theirs.shape[-2]:
        return sd.linalg.diagonal(ours), np.einsum("...ii->...i", theirs)
    key = random_key(rng, theirs.shape, arrays=False)
    return ours[key], np.asarray(theirs[key])


def random_write(rng, target, source):
    """NumPy is given a copy of the source, so it shows what an overlapping write should do."""
    (ours, theirs), (our_source, their_source) = target, source
    key = random_key(rng, theirs.shape, arrays=True)
    shape = theirs[key].shape
    size, kind = int(np.prod(shape)), rng.integers(5)
    if kind == 0 or their_source.size < max(size, theirs.size):
        ours[key] = theirs[key] = int(rng.integers(100))
    elif kind == 1:
        ours[key] = sd.reshape(sd.reshape(our_source, -1)[:size], shape)
        theirs[key] = their_source.flatten()[:size].reshape(shape)
    elif kind == 2:
        ours -= sd.reshape(sd.reshape(our_source, -1)[: ours.size], ours.shape)
        theirs -= their_source.flatten()[: theirs.size].reshape(theirs.shape)
    elif kind == 3:
        start = their_source.size - theirs.size
        ours.assign(sd.reshape(our_source, -1)[start:], reshape=True)
        theirs[...] = their_source.flatten()[start:].reshape(theirs.shape)
    elif theirs.size:
        position = int(rng.integers(-theirs.size, theirs.size))
        ours.flat[position] = -7
        theirs[np.unravel_index(position % theirs.size, theirs.shape)] = -7


@pytest.mark.parametrize("seed", range(20))
def test_random_chains_of_views_and_writes_agree_with_numpy(seed):
    rng = np.random.default_rng(seed)
    for _ in range(20):
        shape = tuple(rng.integers(1, 5, rng.integers(1, 4))) if rng.integers(3) else (24,)
        base = np.arange(np.prod(shape)).reshape(shape).copy(order=rng.choice(["C", "F"]))
        pairs = [(sd.asarray(base, copy=True), base)]
        for _ in range(12):
            first, second = (pairs[n] for n in rng.integers(len(pairs), size=2))
            if rng.integers(2):
                pairs.append(random_view(rng, *first))
            else:
                random_write(rng, first, second)
            for ours, theirs in pairs:
                assert_array_equal(np.asarray(ours), theirs, strict=True)


@pytest.mark.parametrize(
    ("target", "source"),
    [
        (np.s_[::2], np.s_[:5]),
        (np.s_[:5], np.s_[::2]),
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[::-1], np.s_[:]),
        (np.s_[:0:-1], np.s_[-2::-1]),
        (np.s_[-2::-1], np.s_[:0:-1]),
        (np.arange(10) > 0, np.s_[:9]),
        ([1, 2, 3], np.s_[:3]),
    ],
)
def test_an_overlapping_value_is_read_before_it_is_written(target, source):
    x, expected = sd.arange(10), np.arange(10)
    x[target] = x[source]
    expected[target] = np.arange(10)[source]
    assert x.tolist() == expected.tolist()


def test_indices_are_read_before_they_are_overwritten():
    x = sd.asarray([1, 2, 0])
    x[x] = sd.asarray([10, 20, 30])
    assert x.tolist() == [30, 10, 20]


REFUSALS = [
    (lambda x: x.__setitem__(2, 0), sd.BoundsError, "index 2 is out of range for axis 0"),
    (lambda x: x.__setitem__([0, 5], 9), sd.BoundsError, "index 5 is out of bounds"),
    (lambda x: x.__setitem__((0, 0, 0), 9), sd.BoundsError, "3 indices for shape"),
    (lambda x: x.__setitem__(0.5, 9), sd.BoundsError, "not 0.5"),
    (lambda x: x.__setitem__(0, [1, 2]), sd.ShapeError, r"\(2,\) does not broadcast to shape \(3,"),
    (lambda x: x.__setitem__(0, [9, 9, 300]), sd.DTypeError, "300 out of bounds for int8"),
    (lambda x: x.__setitem__(0, 2.5), sd.DTypeError, "int8 cannot hold 2.5"),
    (lambda x: x.__setitem__(0, "7"), sd.DTypeError, "this str has type"),
    (lambda x: x.__setitem__(0, None), sd.DTypeError, "this NoneType has type object"),
    (lambda x: x.assign(sd.ones(3)), sd.DTypeError, "int8 cannot hold float64"),
    (lambda x: x.assign(sd.arange(6)), sd.ShapeError, "does not broadcast"),
    (lambda x: x.assign(sd.arange(5), reshape=True), sd.ShapeError, "differ in size"),
    (lambda x: x.flat.__setitem__(6, 0), sd.BoundsError, "flat: index 6 is out of range"),
    (lambda x: x.T.flat.__setitem__([0, 6], 0), sd.BoundsError, "index 6"),
    (lambda x: operator.iadd(x, 0.5), sd.DTypeError, r"\+=: the result is float64"),
    (lambda x: operator.iadd(x, 300), sd.DTypeError, "300 out of bounds for int8"),
    (lambda x: operator.imul(x, x[None]), sd.ShapeError, r"result has shape \(1, 2, 3\)"),
    (lambda x: operator.ipow(x, sd.asarray([2, 2, -1])), sd.StridaError, "negative integer"),
    (lambda x: operator.imatmul(x, x.T), sd.ShapeError, r"result has shape \(2, 2\)"),
    (lambda x: x.reshape_((4, -1)), sd.ShapeError, "reshape_: .*do not fill"),
    (lambda x: x.permute_((0, 0)), sd.ShapeError, "name an axis twice"),
    (lambda x: x.tile_((-1, 1)), sd.ShapeError, "must not be negative"),
    (lambda x: sd.swap(x, x[0]), sd.ShapeError, "differ in size"),
    (lambda x: sd.swap(x, sd.ones((2, 3))), sd.DTypeError, "int8 and float64 differ"),
    (lambda x: sd.swap(x[:, :2], x[:, 1:]), sd.ArgumentError, "overlap"),
    (lambda x: sd.swap(x, [1, 2]), sd.DTypeError, "not a list"),
    (lambda x: sd.swap(x, sd.broadcast_to(x[0], (2, 3))), sd.ArgumentError, "read-only"),
    (lambda x: sd.broadcast_to(x, (2, 3)).assign(0), sd.ArgumentError, "read-only"),
    (lambda x: operator.iadd(sd.broadcast_to(x, (2, 3)), 1), sd.ArgumentError, "read-only"),
]


@pytest.mark.parametrize(("write", "error", "cause"), REFUSALS)
def test_a_refused_write_leaves_the_array_unchanged(write, error, cause):
    x = sd.asarray([[1, 2, 3], [4, 5, 6]], dtype=sd.int8)
    with pytest.raises(error, match=cause):
        write(x)
    assert (x.tolist(), x.dtype) == ([[1, 2, 3], [4, 5, 6]], sd.int8)


def test_whole_numbers_may_be_written_in_any_form():
    x, mask = sd.zeros(2, dtype=sd.uint8), sd.zeros(2, dtype=sd.bool)
    x[0], x[1], mask[1] = 2.0, True, 1
    assert (x.tolist(), mask.tolist()) == ([2, 1], [False, True])


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float32"])
def test_an_operator_in_place_keeps_the_object_the_type_and_the_memory(name):
    x = same = sd.ones(3, dtype=name)
    view = x[1:]
    x *= sd.asarray([1.0, 2.0, 3.0])
    x **= 2
    assert x is same
    assert (x.dtype.name, view.tolist()) == (name, [4, 9])


def test_earlier_views_keep_the_old_memory_only_when_new_memory_is_needed():
    x = sd.reshape(sd.arange(6), (2, 3)).copy()
    row = x[0]
    x.reshape_((3, 2)).transpose_()[0, 0] = 10
    assert (row.tolist(), x.is_view) == ([10, 1, 2], False)
    x.reshape_(6)[0] = 20
    assert (row.tolist(), x.tolist()) == ([10, 1, 2], [20, 2, 4, 1, 3, 5])


def test_changing_a_tensors_shape_leaves_its_source_alone():
    source = np.arange(6)
    sd.asarray(source).reshape_((2, 3))
    assert source.shape == (6,)


def test_swap_takes_interleaved_views_and_other_shapes():
    x = sd.arange(8)
    sd.swap(x[::2], sd.reshape(x[1::2], (2, 2)))
    assert x.tolist() == [1, 0, 3, 2, 5, 4, 7, 6]


def test_in_place_operators_reach_through_properties_and_sequences():
    x = sd.zeros((2, 2))
    x.T += 1
    x.subtensors((1,))[0] += 2
    x[sd.asarray(1)] *= 5
    assert x.tolist() == [[3, 3], [5, 5]]
    assert x[sd.asarray(1)].is_view


def test_a_numpy_integer_that_does_not_fit_is_refused():
    x = sd.zeros(2, dtype=sd.uint8)
    with pytest.raises(sd.DTypeError):
        x[0] = np.int64(300)
    assert x.tolist() == [0, 0]
