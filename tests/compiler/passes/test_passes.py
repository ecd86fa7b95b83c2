import random

import numpy as np
import pytest

import strida as sd
from strida.compiler.ir import Function, verify
from strida.compiler.passes import ALL, run_passes
from tests.support.graphs import assert_compiles_right, traced
from tests.support.random_graphs import random_graph

X = np.arange(6.0).reshape(2, 3)


def operators(f):
    assert_compiles_right(f, X)
    return [node.op for node in run_passes(traced(f, X), ALL).nodes]


def test_constants_are_folded():
    graph = sd.Graph()
    graph.output("y", graph.input("x", (3,), sd.float64) + sd.exp(graph.constant(X) * 2).T[:, 0])
    assert [step.name for step in graph.compile().profile({"x": X[0]}).steps] == ["add"]


def test_a_large_result_of_small_constants_is_not_stored():
    graph = sd.Graph()
    graph.output("y", graph.constant(np.arange(99.0))[:, None] * np.arange(99.0))
    assert [step.name for step in graph.compile().profile({}).steps] == ["multiply"]


def test_duplicates_are_merged():
    assert operators(lambda x: sd.exp(x[1:] * 2) + sd.exp(x[1:] * 2)) == [
        "index",
        "multiply",
        "exp",
        "add",
    ]


def test_numbers_that_only_compare_equal_are_not_merged():
    assert_compiles_right(lambda x: [sd.signbit(x * 0.0), sd.signbit(x * -0.0)], X)


def test_dead_code_is_removed():
    assert operators(lambda x: [sd.exp(x), -x][1]) == ["negative"]


def test_chains_of_views_are_joined():
    assert operators(lambda x: -x.T.T.reshape(6).reshape(3, 2).reshape(2, 3)) == ["negative"]


def test_small_whole_powers_are_products():
    assert operators(lambda x: x**3) == ["multiply", "multiply"]


def test_every_pass_leaves_a_valid_function():
    for seed in range(40):
        f, inputs = random_graph(random.Random(seed), sd.float32)
        function = traced(f, *inputs)
        for rewrite in ALL:
            function = rewrite(function)
            verify(function)


def test_verification_finds_a_value_that_is_read_too_early():
    function = traced(lambda x: sd.exp(-x), X)
    with pytest.raises(sd.ModelError, match="exp reads a value that nothing has made"):
        verify(Function(function.inputs, function.nodes[::-1], function.outputs))


@pytest.mark.parametrize("factor", [0.5**0.5, 0.7])
def test_one_plus_erf_is_the_normal_distribution(factor):
    def names(f):
        assert_compiles_right(f, x := X.astype("f4") - 2)
        return [node.op for node in run_passes(traced(f, x), ALL).nodes]

    assert "erf" not in names(lambda x: x * (1 + sd.erf(x * factor)))
    assert "normal_cdf" not in names(lambda x: 2 + sd.erf(x * factor))
