"""One graph for many shapes: `jit(dynamic=True)`, named extents, their files and their export."""

import functools

import numpy as np
import onnx
import onnxruntime
import pytest

import strida as sd
from tests.support.generic import CASES, TABLE, feeds_of, normal

each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def check(result, case, arguments):
    expected = np.asarray(case.f(*map(sd.asarray, arguments)))
    scale = max(np.abs(expected).max(initial=0), 1)
    np.testing.assert_allclose(np.asarray(result), expected, atol=1e-4 * scale, strict=True)


@each_case
def test_a_dynamic_function_is_traced_once(case):
    traces = []
    f = sd.jit(lambda *xs: traces.append(0) or case.f(*xs), dynamic=True)
    for arguments in case.streams():
        check(f(*arguments), case, arguments)
    assert len(traces) == 1


@each_case
def test_named_extents_serve_every_shape_and_are_saved(case, tmp_path):
    program = case.graph().compile()
    program.save(tmp_path / "saved")
    loaded = sd.load(tmp_path / "saved")
    assert (loaded.inputs, loaded.outputs) == (program.inputs, program.outputs)
    for arguments in case.streams():
        for each in (program, loaded):
            check(each.run(feeds_of(arguments))["y"], case, arguments)


@each_case
def test_named_extents_are_exported(case):
    if not case.exports:
        with pytest.raises(sd.ModelError, match="no counterpart"):
            case.graph().to_onnx()
        return
    model = case.graph().to_onnx()
    onnx.checker.check_model(model, full_check=True)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    assert [tuple(x.shape) for x in session.get_inputs()] == case.shapes
    for arguments in case.streams():
        if all(x.size for x in arguments):  # onnxruntime refuses some empty arrays.
            check(session.run(None, feeds_of(arguments))[0], case, arguments)


def test_a_program_shows_its_named_extents():
    g = sd.Graph()
    x = g.input("x", ("batch", 3, "image height"))
    assert x.shape == ("batch", 3, "image height")
    g.output("y", x.reshape(x.shape[0], -1))
    program = g.compile()
    assert program.inputs["x"].shape == ("batch", 3, "image height")
    assert program.outputs["y"].shape == ("batch", "3 * 'image height'")
    assert program.profile({"x": normal(2, 3, 5)}).steps[0].shape == (2, 15)
    with pytest.raises(sd.ArgumentError, match="depends on the named extents"):
        _ = program.arena_bytes


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(3, 4), (5, 4)], "'n' is 3 in input 'a', but 5 in input 'b'"),
        ([(3, 5), (3, 4)], r"input 'a' has shape \(3, 5\), but must have \('n', 4\)"),
        ([(3, 4), (4,)], r"input 'b' has shape \(4,\)"),
        ([(41, 4), (41, 4)], r"float32 \(40, 4\).*n = 41"),
    ],
)
def test_feeds_that_do_not_fit_are_refused_and_the_program_stays_usable(shapes, message):
    g = sd.Graph()
    a, b = g.input("a", ("n", 4)), g.input("b", ("n", 4))
    g.output("y", a * b + sd.asarray(TABLE)[: a.shape[0]])
    program, x = g.compile(), normal(6, 4)
    for _ in range(2):
        with pytest.raises(sd.ShapeError, match=message):
            program.run({"a": normal(*shapes[0]), "b": normal(*shapes[1])})
        np.testing.assert_allclose(program.run({"a": x, "b": x})["y"], x * x + TABLE[:6], 1e-6)


def test_different_names_do_not_broadcast_and_a_name_is_no_number():
    g = sd.Graph()
    a, b = g.input("a", ("n",)), g.input("b", "m")
    with pytest.raises(sd.ShapeError, match=r"\(n,\) and \(m,\) do not broadcast"):
        a + b
    with pytest.raises(sd.TracingError, match="n is an extent that each run may change"):
        range(a.shape[0])


def test_a_comparison_while_building_is_a_condition_of_the_graph_and_of_its_file(tmp_path):
    g = sd.Graph()
    x = g.input("x", ("n",))
    g.output("y", x if x.shape[0] == 1 else x - x[0])
    (program := g.compile()).save(tmp_path / "saved")
    for each in (program, sd.load(tmp_path / "saved")):
        assert each.run({"x": np.float32([2, 5])})["y"].tolist() == [0, 3]
        with pytest.raises(sd.ShapeError, match=r"built for .*n != 1 \(with n = 1\)"):
            each.run({"x": np.float32([2])})
    session = onnxruntime.InferenceSession(g.to_onnx().SerializeToString())
    assert session.run(None, {"x": np.float32([2, 5])})[0].tolist() == [0, 3]
    with pytest.raises(Exception, match="not built for these extents"):
        session.run(None, {"x": np.float32([2])})


def test_a_dynamic_function_follows_its_own_branches_on_extents():
    traces = []

    @sd.jit(dynamic=True)
    def f(x):
        traces.append(0)
        return x * 2 if x.shape[0] > 4 else -x, x.shape[0] + 1

    for n in [3, 9, 2, 12, 4, 5, 0]:
        y, count = f(x := normal(n))
        np.testing.assert_array_equal(y, x * 2 if n > 4 else -x)
        assert type(count) is int and count == n + 1
    assert len(traces) == 2


@pytest.mark.parametrize(
    "use",
    [int, float, lambda n: len(range(n)), lambda n: {3: 1, 5: 2}[n], lambda n: np.ones(n).size],
)
def test_an_extent_that_is_read_as_a_number_is_traced_for_each_value(use, monkeypatch, capsys):
    monkeypatch.setenv("STRIDA_DEBUG", "1")
    f = sd.jit(lambda x: x * use(x.shape[0]), dynamic=True)
    for n in (3, 5, 3):
        np.testing.assert_array_equal(f(normal(n)), normal(n) * use(n))
    assert f"x_0 is fixed at 5 by {__file__}" in capsys.readouterr().err


def test_a_dynamic_function_broadcasts_extents_of_one_in_its_gradient():
    f = sd.jit(sd.grad(lambda a, b: (a * b).sum()), dynamic=True)
    for rows in [(3, 3), (1, 4), (4, 1), (1, 1), (5, 5)]:
        a, b = normal(rows[0], 2), normal(rows[1], 2, seed=1)
        expected = np.broadcast_to(b, np.broadcast_shapes(a.shape, b.shape))
        expected = expected.sum(0, keepdims=True) if len(a) == 1 else expected
        np.testing.assert_allclose(f(a, b), expected, 1e-6)
    with pytest.raises(sd.ShapeError, match=r"do not broadcast.*_0 = 3, .*_0 = 4"):
        f(normal(3, 2), normal(4, 2))


def test_the_program_of_a_dynamic_function_keeps_its_extents(tmp_path):
    sd.jit(lambda x: x[:4].mean(0), dynamic=True).program(normal(6, 3)).save(tmp_path / "saved")
    loaded = sd.load(tmp_path / "saved")
    assert loaded.inputs["x"].shape == ("x_0", "x_1")
    for x in (normal(9, 2), normal(3, 5), normal(1, 1)):
        np.testing.assert_allclose(loaded.run({"x": x})["result"], x[:4].mean(0), 1e-5)


def test_plain_jit_still_gives_ints():
    assert sd.jit(lambda x: type(x.shape[0]))(normal(3)) is int


def test_named_extents_run_on_every_device(device):
    program = CASES["mean"].graph().compile(device)
    for arguments in CASES["mean"].streams()[:3]:
        check(program.run(feeds_of(arguments))["y"].to_device("cpu"), CASES["mean"], arguments)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, k: x * (k / x.shape[0]),
        lambda x, k: x * (x.shape[0] * k),
        lambda x, k: x.astype(sd.uint8) + (x.shape[0] + k + 245),
        lambda x, k: x * (np.float64(2) * x.shape[0]),
        lambda x, k: x * (x.shape[0] * np.float32(0.1)),
        lambda x, k: x[~(x.shape[0] // 2)],
        lambda x, k: x * (x.shape[0] - 4) ** 0.5,
    ],
)
def test_an_extent_gives_the_types_and_the_values_that_an_int_does(f):
    dynamic = sd.jit(f, dynamic=True)
    for n in (5, 3, 6):
        x = np.arange(n, dtype=np.float32)
        expected = np.asarray(f(sd.asarray(x), 2))
        np.testing.assert_allclose(np.asarray(dynamic(x, 2)), expected, 1e-6, strict=True)


def test_a_shape_error_that_is_caught_holds_only_for_the_shapes_that_raise_it():
    @sd.jit(dynamic=True)
    def f(x, y):
        try:
            return x + y
        except sd.ShapeError:
            return x * 0

    assert [float(f(np.ones(3), np.ones(n))[0]) for n in (4, 3, 1, 5)] == [0, 2, 2, 0]


def test_two_dynamic_functions_may_share_a_cache_whose_keys_are_extents():
    ramp = functools.cache(np.arange)
    for f in (lambda x: x + ramp(x.shape[0]), lambda x: x * ramp(x.shape[0])):
        dynamic = sd.jit(f, dynamic=True)
        for x in (np.ones(3), np.ones(4)):
            np.testing.assert_array_equal(np.asarray(dynamic(x)), f(x))


@pytest.mark.parametrize(
    ("f", "shape"),
    [
        (lambda x: sd.nn.resize(x, (8, 8)), (1, 2, 8, 5)),
        (lambda x: sd.nn.resize(x, (8, 8), mode="linear"), (1, 2, 8, 8)),
        (sd.nn.layer_norm, (0, 2, 3, 4)),
        (lambda x: sd.arange(2, x.shape[0]), (1, 2, 3, 4)),
    ],
)
def test_named_extents_serve_the_shapes_that_have_shortcuts(f, shape):
    g, x = sd.Graph(), normal(*shape)
    g.output("y", f(g.input("x", ("n", 2, "h", "w"), x.dtype)))
    result = np.asarray(g.compile().run({"x": x})["y"])
    np.testing.assert_allclose(result, np.asarray(f(sd.asarray(x))), atol=1e-6, strict=True)
