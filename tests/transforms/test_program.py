import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import strida as sd


@pytest.mark.parametrize(
    ("plane", "stride", "expected"),
    [
        (
            [[7, 2, 5, 3, 10, 2], [3, 8, 9, 3, 4, 2], [1, 5, 7, 5, 6, 1], [0, 6, 2, 7, 2, 8]],
            (2, 3),
            [[0, 0, 0, 0, 6, 0], [0, 0, 2, 0, 0, 0], [0, 0, 3, 0, 0, 0], [0, 0, 0, 0, 0, 1]],
        ),
        (
            [[7, 2, 5, 3, 8], [3, 8, 9, 3, 4], [1, 5, 7, 5, 6], [0, 6, 2, 10, 2]],
            (2, 2),
            [[0, 0, 0, 0, 0], [0, 0, 8, 0, 0], [0, 0, 3, 0, 0], [0, 0, 0, 1, 0]],
        ),
    ],
)
@pytest.mark.parametrize("copies", [1, 2])
def test_the_gradient_of_max_pooling_as_a_graph(plane, stride, expected, copies, device):
    x, dy, dx = (
        np.tile(np.float32(a), (copies, copies, 1, 1)) for a in (plane, [[2, 6], [3, 1]], expected)
    )
    graph = sd.Graph()
    inputs = graph.input("x", x.shape), graph.input("dy", dy.shape)
    graph.output("dx", sd.max_pool_grad(*inputs, (2, 3), stride=stride, padding="valid"))
    assert_array_equal(graph.compile(device).run({"x": x, "dy": dy})["dx"], dx, strict=True)


def test_shapes_are_known_as_nodes_are_added():
    x = sd.Graph().input("x", (1, 64, 162, 162), sd.uint32)
    y = sd.max_pool(x, 3, stride=2)
    assert (y.shape, y.dtype) == ((1, 64, 80, 80), sd.uint32)
    assert sd.max_pool(x, (4, 3), padding=(2, 1), stride=(1, 2)).shape == (1, 64, 163, 81)


@pytest.mark.parametrize(
    ("pool", "options", "dtype", "expected"),
    [
        (sd.max_pool, {}, sd.uint32,
         [6, 8, 9, 16, 18, 19, 21, 23, 24, 31, 33, 34, 41, 43, 44, 46, 48, 49]),
        (sd.avg_pool, {"count_include_pad": True}, sd.float32,
         np.divide([12, 27, 24, 63, 108, 81, 72, 117, 84, 112, 177, 124, 213, 333, 231, 172, 267,
                    184], 9)),
    ],
)  # fmt: skip
def test_a_tuned_and_profiled_pool_of_a_ramp(pool, options, dtype, expected, device):
    graph, feeds = sd.Graph(), {"x": np.arange(50, dtype=dtype).reshape(1, 2, 5, 5)}
    graph.output(
        "y", pool(graph.input("x", (1, 2, 5, 5), dtype), 3, stride=2, padding=1, **options)
    )
    program = graph.compile(device, tune=True)
    y = program.run(feeds)["y"]
    assert y.dtype == dtype
    assert_allclose(y.reshape(-1), expected, rtol=1e-6)
    assert program.estimated_ms > 0
    assert program.profile(feeds).total_ms > 0


@pytest.fixture
def program():
    graph = sd.Graph()
    graph.output("y", graph.input("x", (2,)) * graph.input("scale", ()))
    return graph.compile()


def test_feeds_may_be_python_values_or_views(program):
    first = program.run({"scale": 2, "x": [1, 2.5]})["y"]
    second = program.run({"x": np.float32([1, 2, 3])[::-2], "scale": np.float32(10)})["y"]
    assert (first.tolist(), second.tolist()) == ([2, 5], [30, 10])


@pytest.mark.parametrize(
    ("feeds", "error", "message"),
    [
        ({"x": [1, 2]}, sd.ArgumentError, "input 'scale' is missing"),
        ({"x": [1, 2], "scale": 1, "z": 1}, sd.ArgumentError, "there is no input 'z'"),
        ({"x": [1], "scale": 1}, sd.ShapeError, r"'x' has shape \(1,\), but must have \(2,\)"),
        ({"x": np.ones(2), "scale": 1}, sd.DTypeError, "'x' is float64, but must be float32"),
        ([[1, 2], 1], sd.DTypeError, "must be a dict"),
    ],
)
def test_wrong_feeds(program, feeds, error, message):
    with pytest.raises(error, match=message):
        program.run(feeds)


def test_a_shape_error_is_raised_where_the_node_is_added_and_adds_nothing():
    graph = sd.Graph()
    x = graph.input("x", (2, 3))
    with pytest.raises(sd.ShapeError, match=r"matmul: shapes \(2, 3\) and \(2, 3\)"):
        x @ x
    with pytest.raises(sd.TracingError, match="depends on the data"):
        x[x > 0]
    assert "matmul" not in graph.to_dot()


def test_a_value_from_another_graph_is_refused():
    first, second = sd.Graph(), sd.Graph()
    a, b = first.input("a", (2,)), second.input("b", (2,))
    for mistake in (lambda: a + b, lambda: b + a, lambda: first.output("y", b)):
        with pytest.raises(sd.TracingError, match="belongs to another graph"):
            mistake()


def test_names_are_taken_once_and_an_output_is_needed():
    graph = sd.Graph()
    graph.input("x", ())
    with pytest.raises(sd.ArgumentError, match="already an input named 'x'"):
        graph.input("x", ())
    with pytest.raises(sd.ArgumentError, match="no outputs"):
        graph.compile()
