import subprocess
import sys

import numpy as np
import pytest

import strida as sd
from strida.core import limits
from tests.support.onnx_models import fed, model_of


@pytest.mark.parametrize("target", ["programs", "onnx"])
@pytest.mark.slow
def test_damaged_files_give_only_stridas_errors(target, pytestconfig):
    command = [sys.executable, "-m", "tests.support.fuzzing", target, "--count", "300"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    cases, runs, _ = (int(word) for word in done.stdout.split() if word.isdigit())
    assert cases == 300 and runs > 30


def test_objects_never_reach_a_kernel():
    with pytest.raises(sd.DTypeError, match="object"):
        sd.erf(None)


def test_a_compiled_loop_stops_at_the_limit(monkeypatch):
    count = sd.jit(lambda stop: sd.while_loop(lambda n: n < stop, lambda n: n + 1, 0))
    monkeypatch.setenv("STRIDA_MAX_TURNS", "50")
    assert count(50).item() == 50
    with pytest.raises(sd.ModelError, match="more than 50 turns; STRIDA_MAX_TURNS"):
        count(51)


@pytest.mark.parametrize(
    ("start", "trips", "limit"), [("", 2 * 10**6, ""), ("go", 2**63 - 1, "20")]
)
def test_a_models_loop_stops_at_the_limit(start, trips, limit, monkeypatch):
    monkeypatch.setenv("STRIDA_MAX_TURNS", limit)
    body = "b (int64 n, bool on, float v) => (bool o, float w) { o = Identity(on) w = Neg(v) }"
    text = f'g (float x) => (float y) {{ y = Loop <body = {body}> (trips, "{start}", x) }}'
    session = sd.onnx.InferenceSession(model_of(text, trips=trips, go=True))
    with pytest.raises(sd.ModelError, match="turns"):
        fed(session, [np.float32(1)])


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("MOST_NODES", 2, "more than 2 nodes"),
        ("MOST_NESTING", 0, "nest over"),
        ("MOST_AXES", 1, "2 axes"),
        ("MOST_BYTES", 8, "past the limit"),
    ],
)
def test_a_program_past_a_limit_is_refused(limit, value, message, tmp_path, monkeypatch):
    sd.jit(lambda x: sd.cond(sd.sum(x) > 0, sd.exp, sd.sin, x)).program(np.ones((2, 2))).save(
        tmp_path / "p"
    )
    monkeypatch.setattr(limits, limit, value)
    with pytest.raises(sd.ModelError, match=message):
        sd.load(tmp_path / "p")


def test_a_diagonal_far_past_the_corner_is_empty():
    diagonal = sd.jit(lambda x: sd.linalg.diagonal(x, offset=-(2**31)))
    assert diagonal(np.ones((2, 3, 2))).shape == (2, 0)


def test_constants_that_cannot_be_worked_out_give_stridas_error():
    graph = sd.Graph()
    graph.output("y", sd.take(graph.constant(np.ones(2)), np.array([5])))
    with pytest.raises(sd.BoundsError, match="gather"):
        graph.compile()


def _many_huge_steps(x):
    parts = [sd.cumulative_sum(sd.broadcast_to(x[0] + n, (2**52,))) for n in range(300)]
    return sd.stack([part[-1] for part in parts])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: sd.tile(x, (2**40, 2**40)),
        lambda x: sd.sum(sd.broadcast_to(x, (2**40, 2**40, 3))),
        lambda x: sd.cond(x[0] > 0, lambda y: sd.sum(sd.tile(y, (2**62,))), sd.sum, x),
        _many_huge_steps,
    ],
)
def test_a_computed_size_past_the_limit_is_refused(f):
    with pytest.raises(sd.ShapeError, match="past the limit"):
        sd.jit(f)(np.ones(3))


@pytest.mark.parametrize("name", [",", "f4,(", "(,)f4", "1 1f4"])
def test_a_name_that_numpy_cannot_parse_is_no_type(name):
    with pytest.raises(sd.DTypeError, match="dtype must be one of"):
        sd.zeros(1, dtype=name)
