import operator
import time
import tracemalloc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pytest

import strida as sd
from strida.backends.cpu import loader
from strida.transforms.jit import MOST_SPECIALISATIONS
from tests.support.graphs import assert_same

X = np.arange(6, dtype=np.float32).reshape(2, 3)


def counted(f, **options):
    traces = []

    def g(x, n=None):
        traces.append(n)
        return f(x, n)

    return sd.jit(g, **options), traces


def test_a_changed_number_traces_and_compiles_nothing():
    f, traces = counted(lambda x, n: x * (n + 1))
    f(X, 0.5)
    kernels = len(loader._compiled)
    assert_same([f(X, 2.0), f(X, -0.25)], [X * 3, X * 0.75])
    assert (len(traces), len(loader._compiled)) == (1, kernels)


def test_shapes_types_and_static_values_each_get_a_plan():
    f, traces = counted(lambda x, n: x if n else -x)
    for arguments in [(X, True), (X, False), (X, None), (X, "a"), (X[0], "a"), (X > 0, "a")] * 2:
        f(*arguments)
    assert len(traces) == 6


@pytest.mark.parametrize("dtype", ["uint8", "int32", "float16", "float32", "bool"])
@pytest.mark.parametrize("number", [3, 2.5])
def test_numbers_are_weakly_typed(dtype, number):
    def f(x, n):
        return x * n, x > n, sd.where(x > 0, x, n), x + n * 2, sd.minimum(x, n)

    x = sd.asarray(X.astype(dtype))
    assert_same(sd.jit(f)(x, number), f(x, number))


def test_an_integer_that_does_not_fit_is_refused_when_it_comes():
    f = sd.jit(lambda x, n: x + n)
    assert f(np.uint8([1]), 200).tolist() == [201]
    with pytest.raises(sd.DTypeError, match="300 out of bounds for uint8"):
        f(np.uint8([1]), 300)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, n: sd.sum(x, axis=n),
        lambda x, n: sd.reshape(x, (n, -1)),
        lambda x, n: sd.max_pool(x, n, layout="HW"),
        lambda x, n: sd.max_pool(x, 1, stride=(n, n), layout="HW"),
        lambda x, n: sd.zeros(n),
        lambda x, n: x[:n],
        lambda x, n: [x for _ in range(n)][0],  # noqa: RUF015
    ],
)
def test_a_number_as_a_shape_axis_or_window_must_be_static(use):
    with pytest.raises(sd.TracingError, match="static_argnames"):
        sd.jit(use)(X, 1)
    static = sd.jit(use, static_argnames="n")
    assert_same([static(X, 1), static(X, n=1)], [use(sd.asarray(X), 1)] * 2)


def test_nested_arguments_and_results():
    Pair = namedtuple("Pair", "a b")
    result = sd.jit(lambda p: {"sum": [p["w"].a + p["w"].b], "tag": p["tag"]})(
        {"w": Pair(X, 1), "tag": "t"}
    )
    assert result["tag"] == "t"
    assert_same(result["sum"], [X + 1])


def test_captured_arrays_are_copied_when_traced():
    captured = X.copy()
    f = sd.jit(lambda x: x + captured)
    f(X)
    captured[...] = 0
    assert_same([f(X)], [X * 2])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda x: x if sd.sum(x) > 0 else -x, "control flow cannot depend.*sd.cond"),
        (lambda x: x.__setitem__(0, 1), "cannot write into a traced value"),
        (lambda x: x.__iadd__(1), "cannot write into a traced value"),
        (lambda x: sd.max_pool(x, 1, layout="HW", out=X.copy()), "cannot be written into `out`"),
        (lambda x: np.asarray(x), "has no data to read"),
        (lambda x: float(x[0, 0]), "has no data to read"),
    ],
)
def test_what_a_traced_value_refuses(mistake, message):
    with pytest.raises(sd.TracingError, match=message):
        sd.jit(mistake)(X)


def test_a_traced_value_that_outlives_its_trace_is_refused():
    kept = []
    sd.jit(lambda x: kept.append(x) or x)(X)
    with pytest.raises(sd.TracingError, match="another graph"):
        sd.jit(lambda x: x + kept[0])(X)


def test_jitted_functions_nest_and_serve_as_methods():
    class Layer:
        @sd.jit
        def __call__(self, x):
            return sd.jit(lambda y: y * x)(x + 1)

    assert_same([Layer()(X)], [X * (X + 1)])


def test_elementwise_is_one_loop_over_broadcast_arrays():
    f = sd.elementwise(lambda a, b, c: sd.where(a > 2, a * b, c))
    assert_same([f(X, X[0], -1)], [np.where(X > 2, X * X[0], -1)])
    assert sd.elementwise(lambda a: 1.0)(X).shape == X.shape


def test_plans_share_their_copy_of_a_captured_array():
    table = np.arange(2.0**18)
    f = sd.jit(lambda i: sd.take(table, i))
    f(np.arange(2))
    tracemalloc.start()
    results = [f(np.arange(n)) for n in range(3, 9)]
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert held < table.nbytes
    assert results[-1].tolist() == list(range(8))


def test_comparisons_of_numbers_count_as_in_python():
    def f(x, t):
        return x * ((t > 1) + (t > 2)), x * ((t > 1) * 0.5), sd.where((t > 1) & (t < 9), x, 0)

    assert_same(sd.jit(f)(X, 4), f(X, 4))


def test_a_dataclass_with_arrays_is_followed():
    @dataclass
    class Layer:
        weights: np.ndarray
        pooling: sd.PoolConfig

        @sd.jit
        def scaled(self, x):
            return Layer(sd.max_pool(self.weights * x, self.pooling), self.pooling)

    layer = Layer(X, sd.PoolConfig(1, layout="HW"))
    layer.scaled(X)
    layer.weights = X * 5
    assert_same([layer.scaled(X).weights], [5 * X * X])


def test_other_objects_with_arrays_are_refused_unless_frozen():
    class Layer:
        def __init__(self, weights):
            self.weights = weights

    def f(layer, x):
        return layer.weights * x

    with pytest.raises(sd.TracingError, match=r"an argument is a Layer with arrays.*dataclass"):
        sd.jit(f)(Layer(X), X)
    with pytest.raises(sd.TracingError, match="a result is a Layer with arrays"):
        sd.jit(Layer)(X)
    assert_same([sd.jit(f, static_argnames="layer")(Layer(X), X)], [X * X])


def test_a_nested_call_gets_tensors_that_it_cannot_change():
    look_up = sd.jit(lambda table, i: table[i])
    assert_same([sd.jit(lambda i: look_up(X, i))(np.array([1]))], [X[1:]])
    with pytest.raises(sd.ArgumentError, match="read-only"):
        sd.grad(sd.jit(lambda w, x: sd.sum(w * x.__imul__(2))))(1.0, X.copy())


@pytest.mark.parametrize("name", ["lt", "ge", "eq", "add", "floordiv", "truediv", "mod", "pow"])
def test_two_numbers_give_what_python_does(name):
    function = getattr(operator, name)
    for pair in [(7, 2), (2, 7), (7, 2.5), (2.5, 2.5)]:
        assert sd.jit(function)(*pair).item() == pytest.approx(function(*pair))


@pytest.mark.parametrize(
    ("f", "usual", "extreme"),
    [
        (lambda x, n: x / (n * n), 3, 2**40),
        (lambda x, n: x * 2**n, 3, -2),
        (lambda x, n: x * ((1 << n) > 5), 1, 64),
        (lambda x, n: x * ((n * 48271 + 1) % 1000), 7, 2**60),
    ],
)
def test_arithmetic_among_int_arguments_does_not_wrap_around(f, usual, extreme):
    jitted, traces = counted(f)
    for n in (usual, extreme, usual + 1):
        np.testing.assert_allclose(jitted(X, n), f(X, n), rtol=1e-6)
    assert len(traces) == 2


def test_shapes_that_come_once_do_not_evict_one_in_use():
    f, traces = counted(lambda x, n: x)
    for x in [X, X, *map(np.zeros, range(MOST_SPECIALISATIONS + 10)), X]:
        f(x, x is X)
    assert traces.count(True) == 1


def test_threads_that_meet_a_new_shape_trace_it_once():
    f, traces = counted(lambda x, n: time.sleep(0.05) or -x)
    with ThreadPoolExecutor(6) as pool:
        assert_same(list(pool.map(f, [X] * 6)), [-X] * 6)
    assert len(traces) == 1
