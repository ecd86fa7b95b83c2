"""Every plan of a jitted function sees the same values in the arrays that it captures."""

import functools
import tracemalloc
from collections import UserDict
from types import SimpleNamespace

import dask.array
import numpy as np
import pytest

import strida as sd
from strida.transforms import captures

TABLE = np.zeros(1)


class Layer:
    def __init__(self, w):
        self.w, self.itself = w, self

    @property
    def weights(self):
        return self.itself.w

    def __call__(self, x):
        return x.sum() * self.weights


def in_a_global(w):
    global TABLE
    TABLE = w
    return lambda x: (scaled_by_table(x) + x.sum() * TABLE) / 2


def scaled_by_table(x):
    return x.sum() * TABLE


def on_two_paths(w):
    layer = Layer(w)
    both = [layer, {"again": (layer,)}]
    return lambda x: (both[0](x) + both[1]["again"][0](x)) / 2


# Each makes a function that gives x.sum() * w.
CAPTURING = {
    "closure": lambda w: lambda x: x.sum() * w,
    "worked out in NumPy": lambda w: lambda x: x.sum() * (w * 4) / 4,
    "view": lambda w: lambda x: (x.sum() * w[::-1])[::-1],
    "tensor": lambda w: (lambda t: lambda x: x.sum() * t)(sd.asarray(w)),
    "default": lambda w: lambda x, w=w: x.sum() * w,
    "partial": lambda w: functools.partial(lambda x, w: x.sum() * w, w=w),
    "mapping": lambda w: (lambda d: lambda x: x.sum() * d["w"])(UserDict(w=w)),
    "object": Layer,
    "method": lambda w: Layer(w).__call__,
    "jitted": lambda w: (lambda g: lambda x: g(x) + 0)(sd.jit(Layer(w))),
    "gradient": lambda w: (lambda g: lambda x: g(x.sum() + w * 0))(
        sd.grad(lambda v: sd.sum(v * v * w) / 2)
    ),
    "global": in_a_global,
    "two paths": on_two_paths,
}


@pytest.mark.parametrize("size", [4, 5000])
@pytest.mark.parametrize("capturing", CAPTURING.values(), ids=CAPTURING)
def test_a_new_shape_sees_the_first_value(capturing, size):
    w = np.arange(float(size))
    f = sd.jit(capturing(w))
    f(np.ones(2))
    w += 7
    for n in (3, 2, 5):
        np.testing.assert_array_equal(f(np.ones(n)), n * np.arange(size))
    assert w[0] == 7


@pytest.mark.parametrize(
    ("first", "later"), [(2, 3), (2, 2.0), (0.0, -0.0), (np.float32(2), np.float32(3))]
)
def test_a_captured_number_is_read_once(first, later):
    settings, layer, number = {"k": first}, Layer(first), first
    functions = [
        sd.jit(f) for f in (lambda x: x.sum() * settings["k"], layer, lambda x: x.sum() * number)
    ]
    expected = [np.asarray(f(np.int8([1, 0]))).tobytes() for f in functions]
    settings["k"] = layer.w = number = later
    sd.clear_caches()
    for x in (np.int8([1, 0]), np.int8([1])):
        assert [np.asarray(f(x)).tobytes() for f in functions] == expected


@pytest.mark.parametrize("size", [3, 3000])
def test_a_captured_table_of_numbers_is_read_once(size):
    table = list(range(size))
    f = sd.jit(lambda x: x.sum() * table[2])
    f(np.ones(1))
    table[2] = 9
    assert [f(np.ones(n)).item() for n in (1, 2, 3)] == [2, 4, 6]


def test_a_function_may_count_its_traces():
    count = 0

    @sd.jit
    def f(x):
        nonlocal count
        count += 1
        return x

    for n in (1, 2, 3):
        count = 0
        f(np.ones(n))
        assert count == 1


def test_a_global_that_only_shares_an_attributes_name_is_not_captured(monkeypatch):
    f = sd.jit(Layer(2))
    for n in (1, 2):
        monkeypatch.setitem(globals(), "weights", n)
        assert f(np.ones(n)).item() == 2 * n


def test_a_variable_that_is_bound_to_another_array():
    state = SimpleNamespace(params={"w": np.float32([1, 2])})
    f = sd.jit(lambda x: x.sum() * state.params["w"])
    f(np.ones(2))
    state.params = {"w": np.float32([8, 9, 10])}
    assert f(np.ones(3)).tolist() == [3, 6]
    assert sd.jit(f.__wrapped__)(np.ones(1)).tolist() == [8, 9, 10]


def test_a_frozen_argument_is_read_once_until_it_holds_another_array():
    f, layer = sd.jit(Layer.__call__, static_argnames="self"), Layer(np.float32([1, 2]))
    f(layer, np.ones(2))
    layer.w *= 10
    assert [f(layer, np.ones(n)).tolist() for n in (2, 3)] == [[2, 4], [3, 6]]
    layer.w = np.float32([5, 6])
    assert [f(layer, np.ones(n)).tolist() for n in (2, 3)] == [[10, 12], [15, 18]]


def test_a_function_may_write_to_its_own_arrays():
    scratch = np.zeros(1)

    def f(x):
        for _ in range(2):
            scratch[0] += 1
            x = x + scratch
        return x

    jitted = sd.jit(f)
    assert [jitted(np.zeros(n))[0].item() for n in (1, 2, 3)] == [1 + 2, 3 + 4, 5 + 6]


def test_a_change_that_cannot_be_undone_is_refused():
    class Settings:
        w = np.ones(2)

    f = sd.jit(lambda x: x.sum() * Settings.w)
    f(np.ones(2))
    Settings.w[0] = 3
    with pytest.raises(sd.TracingError, match=r"captured value Settings\.w has changed"):
        f(np.ones(3))


def test_arrays_past_the_limit_are_checked_without_a_copy(monkeypatch):
    monkeypatch.setattr(captures, "MOST_COPIED_BYTES", 1000)
    samples = np.arange(2.0**19).reshape(-1, 2)
    f = sd.jit(lambda x: x.sum() * samples[1])
    tracemalloc.start()
    results = [f(np.ones(n)).tolist() for n in (2, 3)]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert results == [[4, 6], [6, 9]]
    assert held < samples.nbytes
    samples[1] = 0
    with pytest.raises(sd.TracingError, match="captured value samples has changed"):
        f(np.ones(4))


def test_a_file_that_is_mapped_for_reading_keeps_its_first_value(tmp_path):
    writer = np.memmap(tmp_path / "table", "float64", "w+", shape=1)
    table = np.memmap(tmp_path / "table", "float64", "r")
    f = sd.jit(lambda x: x + table)
    assert f(np.ones(1)).tolist() == [1]
    writer[0] = 5
    assert f(np.ones(2)).tolist() == [1, 1]


def test_a_lazy_array_that_has_changed_is_refused():
    table = dask.array.zeros(1)
    f = sd.jit(lambda x: x + table.compute())
    assert [f(np.ones(n)).tolist() for n in (1, 2)] == [[1], [1, 1]]
    table[0] = 5
    with pytest.raises(sd.TracingError, match="table has changed"):
        f(np.ones(3))


def test_a_huge_lazy_array_is_not_loaded():
    table = dask.array.ones(2**50, chunks=2**40)
    assert sd.jit(lambda x: x + table.ndim)(np.ones(1)).tolist() == [2]


@pytest.mark.parametrize("change", [lambda items: items.append(np.ones(1)), list.clear])
def test_a_list_keeps_its_first_items(change):
    terms = [np.ones(1)]
    f = sd.jit(lambda x: sum(terms, x))
    assert f(np.ones(1)).tolist() == [2]
    change(terms)
    assert [f(np.ones(n)).tolist() for n in (2, 3)] == [[2, 2], [2, 2, 2]]


def test_a_dict_keeps_its_first_keys():
    options = {}
    f = sd.jit(lambda x: x * options.get("scale", 1))
    assert f(np.ones(1)).tolist() == [1]
    options["scale"] = 5
    assert f(np.ones(2)).tolist() == [1, 1]


def test_a_list_that_has_grown_and_whose_item_has_changed_is_refused():
    terms = [np.ones(1)]
    f = sd.jit(lambda x: sum(terms, x))
    f(np.ones(1))
    terms[0][0] = 5
    terms.append(np.ones(1))
    with pytest.raises(sd.TracingError, match="terms has changed"):
        f(np.ones(2))
