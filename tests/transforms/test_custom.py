import numpy as np
import pytest

import strida as sd
from strida.ops import registry
from tests.support.graphs import assert_compiles_right, assert_same, step_names

X = np.array([1.0, -2.0, 3.0])


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_OPERATORS", dict(registry._OPERATORS))


def register_scale():
    return sd.ops.register(
        "scale",
        infer=lambda x, by: (x.shape, x.dtype),
        reference=lambda x, by: x * by,
        gradient=lambda dy, y, x, by: dy * by,
        grad_needs=["dy"],
    )


def test_it_runs_eagerly_in_a_graph_and_backward():
    scale = register_scale()

    def f(x):
        return sd.sum(scale(x + 1, by=3) ** 2)

    assert_same([scale(X, by=3), sd.grad(f)(X)], [X * 3, 18 * (X + 1)])
    assert_compiles_right(sd.value_and_grad(f), X)
    assert "scale (host)" in step_names(f, X)
    assert sd.ops.get("scale").grad_needs == {"dy"}


def test_a_saved_program_needs_the_operator_to_be_registered(tmp_path):
    scale = register_scale()
    sd.jit(lambda x: scale(x, by=3)).program(X).save(tmp_path / "p")
    assert_same(sd.load(tmp_path / "p").run({"x": X}).values(), [X * 3])
    del registry._OPERATORS["scale"]
    with pytest.raises(sd.ModelError, match="no operator is named 'scale'"):
        sd.load(tmp_path / "p")


def test_several_results():
    split = sd.ops.register("split", lambda x: [x, x], np.modf, lambda dy, y, x: dy[0])
    assert_compiles_right(sd.value_and_grad(lambda x: sd.sum(split(x)[0] * split(x)[1])), X / 2)


def test_a_reference_is_held_to_its_shape_rule():
    wrong = sd.ops.register("wrong", lambda x: x, lambda x: x[1:])
    for f in (wrong, sd.jit(wrong)):
        with pytest.raises(sd.ShapeError, match=r"^wrong: the reference gave shape \(2,\)"):
            f(X)


def test_a_missing_gradient_and_a_taken_name():
    plain = sd.ops.register("plain", lambda x: x, np.negative)
    with pytest.raises(sd.TracingError, match="plain has no gradient"):
        sd.grad(lambda x: sd.sum(plain(x)))(X)
    with pytest.raises(sd.ArgumentError, match="already an operator named 'exp'"):
        sd.ops.register("exp", lambda x: x, np.exp)
