"""Programs in the disk cache. Each new session stands for a new process."""

from contextlib import suppress

import numpy as np
import onnx
import pytest

import strida as sd
from strida.compiler import store
from strida.kernel import cache
from strida.onnx import segments
from tests.onnx.test_backend import EXEMPT
from tests.support.dynamic import counting
from tests.support.onnx_cases import assert_close, check_case, node_cases
from tests.support.onnx_models import fed, in_onnxruntime, model_of, normal

WEIGHTS = {"w": normal(96, 64), "v": normal(96, 96), "table": normal(300, 64), "b": normal(96)}
NETWORK = """g (float[n, 64] x, int64[n] rows) => (float[n, 96] y) {
    picked = Gather(table, rows)
    sum = Add(x, picked)
    hidden = Gemm<transB = 1>(sum, w, b)
    active = Relu(hidden)
    y = MatMul(active, v)
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("STRIDA_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(segments, "FEWEST_STORED_NODES", 1)
    return tmp_path / "cache"


def feeds(n):
    return [normal(n, 64), np.arange(n) * 2]


def traces_of(source, *stream, model=None):
    """Of a new session, whose results must be ONNX Runtime's."""
    with counting() as counts:
        session = sd.onnx.InferenceSession(source)
        for arrays in stream:
            assert_close(fed(session, arrays), in_onnxruntime(model or source, *arrays), 1e-4, 1e-3)
    return counts["traces"]


def test_a_stored_program_serves_all_the_shapes_that_its_guards_pass():
    model = model_of(NETWORK, **WEIGHTS)
    assert traces_of(model, feeds(5), feeds(60)) == 1
    assert traces_of(model, feeds(70), feeds(9), feeds(5)) == 0
    assert traces_of(model, feeds(7), feeds(1), feeds(8)) == 1
    assert traces_of(model, feeds(1), feeds(8)) == 0


def test_a_stored_program_explains_bad_data_and_can_be_profiled():
    model = model_of(NETWORK, **WEIGHTS)
    traces_of(model, feeds(5))
    with counting() as counts:
        with pytest.raises(sd.BoundsError, match="index 300"):
            fed(sd.onnx.InferenceSession(model), [normal(6, 64), np.full(6, 300)])
        profile = sd.onnx.load(model).profile(dict(zip(("x", "rows"), feeds(7), strict=True)))
    assert (profile.steps[-1].shape, counts["traces"]) == ((7, 96), 0)


@pytest.mark.parametrize(("name", "traces"), [("w", 0), ("v", 0), ("table", 0), ("b", 1)])
def test_edited_weights_are_read_again(name, traces):
    traces_of(model_of(NETWORK, **WEIGHTS), feeds(5))
    edited = WEIGHTS | {name: normal(*WEIGHTS[name].shape, seed=1)}
    assert traces_of(model_of(NETWORK, **edited), feeds(5)) == traces


@pytest.mark.parametrize(
    ("old", "new"),
    [("Relu", "Tanh"), ("transB = 1", "transB = 1, alpha = 2.0"), ("x, picked", "x, x")],
)
def test_an_edited_graph_is_traced_again(old, new):
    traces_of(model_of(NETWORK, **WEIGHTS), feeds(5))
    assert traces_of(model_of(NETWORK.replace(old, new), **WEIGHTS), feeds(5)) == 1


def test_a_model_with_fixed_shapes_does_not_take_the_program_of_one_with_open_shapes():
    traces_of(model_of(NETWORK, **WEIGHTS), feeds(5))
    session = sd.onnx.InferenceSession(model_of(NETWORK.replace("[n", "[5"), **WEIGHTS))
    fed(session, feeds(5))
    with pytest.raises(sd.ShapeError, match="6"):
        fed(session, feeds(6))


def test_edited_external_data_is_read_again(tmp_path):
    path = tmp_path / "model.onnx"
    for seed in (0, 1):
        weights = {name: normal(*w.shape, seed=seed) for name, w in WEIGHTS.items()}
        (tmp_path / "data").unlink(missing_ok=True)
        options = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
        onnx.save(model_of(NETWORK, **weights), path, **options)
        traces_of(path, feeds(5), model=model_of(NETWORK, **weights))


# In each, the numbers in a large constant shape the program.
READING = {
    "an exponent that a pass folds": "p = Gather(w, zero) q = Gather(p, zero) y = Pow(x, q)",
    "a branch's own folding": """y = If(yes) <
        then_branch = a () => (float[] p) { top = ReduceMax<keepdims = 0>(w) p = Mul(x, top) },
        else_branch = b () => (float[] q) { q = Neg(x) }>""",
    "a branch's result": """m = If(yes) <
        then_branch = a () => (float[] p) { p = Identity(w) },
        else_branch = b () => (float[] q) { q = Neg(w) }>
        top = ReduceMax<keepdims = 0>(m) y = Mul(x, top)""",
    "a slice that a shape picks": """s = Shape<start = 1>(x) row = Slice(w, first, s)
        top = ReduceMax<keepdims = 0>(row) y = Pow(x, top)""",
}


@pytest.mark.parametrize("nodes", READING.values(), ids=READING)
def test_a_program_that_depends_on_a_large_weights_numbers_follows_an_edit(nodes):
    small = {"zero": np.int64(0), "yes": np.array(True), "first": np.int64([0])}
    small = {name: value for name, value in small.items() if name in nodes}
    for top in (2, 3):
        w = np.abs(normal(100, 80)) / 10
        w[0, 0] = top
        model = model_of(f"g (float[n, 1] x) => (float[] y) {{ {nodes} }}", w=w, **small)
        traces_of(model, [np.abs(normal(5, 1))])


def test_tied_weights_that_come_apart_are_not_taken_for_one():
    text = "g (float[n, 96] x) => (float[] y) {{ {} h = MatMul(x, v) y = MatMul(h, u) }}"
    traces_of(model_of(text.format("u = Identity(v)"), v=WEIGHTS["v"]), [normal(5, 96)])
    traces_of(model_of(text.format(""), v=WEIGHTS["v"], u=normal(96, 96, seed=1)), [normal(5, 96)])


@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-1] + b"?", lambda b: b""]
)
def test_each_damaged_entry_is_made_again(folder, damage):
    model = model_of(NETWORK, **WEIGHTS)
    traces_of(model, feeds(5))
    pickles = [each for each in folder.iterdir() if each.read_bytes()[cache.CHECKSUM_BYTES] == 0x80]
    assert len(pickles) == 2  # The index and the program.
    for entry in pickles:
        entry.write_bytes(damage(entry.read_bytes()))
        assert traces_of(model, feeds(5)) == 1
        assert traces_of(model, feeds(5)) == 0


def test_a_program_of_other_source_or_settings_is_stale(monkeypatch):
    model = model_of(NETWORK, **WEIGHTS)
    traces_of(model, feeds(5))
    monkeypatch.setenv("STRIDA_WINOGRAD", "0")
    assert traces_of(model, feeds(5)) == 1
    monkeypatch.setattr(store, "SOURCES", store.SOURCES[1:])
    assert traces_of(model, feeds(5)) == 1


def test_stored_and_traced_programs_share_their_packed_weights():
    def large_constants(arrays):
        calls = []

        class Hooks(sd.onnx.runner.RunHooks):
            def segment(self, call):
                calls.append(call)
                return call.run()

        loaded._run(
            dict(zip(("x", "rows"), map(sd.asarray, arrays), strict=True)), None, hooks=Hooks()
        )
        return {x.ctypes.data for x in calls[0].executable.program.constants if x.nbytes > 2**14}

    model = model_of(NETWORK, **WEIGHTS)
    traces_of(model, feeds(5))
    loaded = sd.onnx.load(model)
    stored = large_constants(feeds(5))
    assert len(stored) >= 3 and stored == large_constants(feeds(1))


def test_segments_after_a_graph_break_are_stored_too():
    text = """g (float[n] x) => (float[] y) {
        kept = Relu(x) places = NonZero(kept) flat = Squeeze(places, first)
        picked = Gather(x, flat) count = Shape(picked) ones = ConstantOfShape(count)
        y = Add(picked, ones)
    }"""
    model = model_of(text, first=np.int64([0]))
    assert traces_of(model, [normal(20)], [normal(30)]) == 2
    assert traces_of(model, [normal(40)], [normal(25)]) == 0


@pytest.mark.slow
def test_the_programs_of_all_operators_can_be_stored():
    stored = 0
    for name, case in list(node_cases().items())[::3]:
        with suppress(sd.ModelError):  # `tests/onnx/test_backend.py` says which are refused.
            if not EXEMPT.fullmatch(name):
                check_case(case)
                with counting() as counts:
                    check_case(case)
                stored += not counts["traces"]
    assert stored > 550
