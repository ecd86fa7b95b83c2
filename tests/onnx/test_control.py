"""If, Loop, Scan and the recurrent layers: their results, and whether they split a run."""

import numpy as np
import pytest

import strida as sd
from strida.onnx.runner import RunHooks
from tests.support.onnx_cases import assert_close
from tests.support.onnx_models import assert_agrees, fed, model_of, normal, single

CONSTANTS = {
    "yes": True,
    "ten": 10,
    "many": 2**63 - 1,
    "zero": np.float32(0),
    "big": np.float32(40),
    "w": normal(3, 3) / 2,
    "ones": np.ones(3, "f4"),
    "axes": [0],
    "step": [1],
}


def model(text, opset=17):
    words = set(text.translate(str.maketrans("(),", "   ")).split())
    return model_of(text, opset, **{name: x for name, x in CONSTANTS.items() if name in words})


class Parts(RunHooks):
    """Lists a run's segments, each as the branches and loops in it, and its host steps."""

    def __init__(self):
        self.seen = []

    def segment(self, call):
        nodes = call.segment.programs.compiled.function.nodes
        self.seen.append([node.op for node in nodes if node.op in ("cond", "scan", "while_loop")])
        return super().segment(call)

    def host_step(self, node, run):
        self.seen.append(node.op)
        return run()


def parts(proto, *arrays):
    loaded, hooks = sd.onnx.load(proto), Parts()
    feeds = {x.name: sd.asarray(array) for x, array in zip(loaded.inputs, arrays, strict=True)}
    loaded._run(feeds, None, hooks=hooks)
    return hooks.seen


def branch(otherwise, test="s = ReduceSum<keepdims = 0>(x) c = Greater(s, zero)"):
    return model(f"""g (float[3] x, int64 n) => (float[] y) {{
        {test}
        y = If(c) <then_branch = t () => (float[] a) {{ a = MatMul(x, w) }},
                   else_branch = e () => (float[] b) {{ {otherwise} }}>
    }}""")


@pytest.mark.parametrize(
    ("proto", "expected"),
    [
        (branch("b = Neg(x)"), [["cond"]]),
        (branch("b = Concat<axis = 0>(x, x)"), [[], []]),
        (branch("p = NonZero(x) b = Cast<to = 1>(p)"), [[], []]),
        (branch("b = Concat<axis = 0>(x, x)", test="c = Equal(n, ten)"), [[]]),
    ],
    ids=["alike", "other shape", "graph break", "option"],
)
def test_branches(proto, expected, device):
    x = abs(normal(3))
    assert_agrees(proto, [x, np.array(10)], [-x, np.array(2)], device=device)
    assert parts(proto, x, np.array(10)) == expected


def test_a_branch_that_cannot_work_fails_only_when_it_is_chosen():
    session = sd.onnx.InferenceSession(branch("b = Reshape(x, step)"))
    assert_close(fed(session, [np.ones(3, "f4"), 0]), [CONSTANTS["w"].sum(0)], 1e-5, 1e-6)
    with pytest.raises(sd.ShapeError, match="Reshape node"):
        fed(session, [-np.ones(3, "f4"), 0])


GOES_ON = {
    "always": "go = Identity(c)",
    "by index": "go = Less(i, ten)",
    "by data": "top = ReduceL1<keepdims = 0>(t) go = Less(top, big)",
}
UPDATE = "f = Cast<to = 1>(i) p = MatMul(s, w) t = Add(p, f)"


def loop(bounds, goes_on, stacks, update=UPDATE):
    return model(f"""g (float[3] x, int64 n, bool on) => (float[] y {", float[] ys" * stacks}) {{
        y {", ys" * stacks} = Loop({bounds}, x) <body = b (int64 i, bool c, float[] s)
                => (bool go, float[] t {", float[3] u" * stacks}) {{
            {update}
            {GOES_ON[goes_on]}
            {"u = Mul(t, x)" * stacks}
        }}>
    }}""")


@pytest.mark.parametrize(
    ("bounds", "goes_on", "stacks", "expected"),
    [
        ("ten, yes", "always", True, [["scan"]]),
        ("ten, ", "always", False, [["scan"]]),
        ("many, yes", "by index", True, [["scan"]]),
        ("many, yes", "by index", False, [["while_loop"]]),
        ("n, on", "always", False, [["while_loop"]]),
        ("n, on", "by data", False, [["while_loop"]]),
        (", on", "by data", False, [["while_loop"]]),
        ("n, ", "always", False, [["while_loop", "while_loop"]]),
        ("n, yes", "always", True, [[], ["scan"]]),
        ("n, on", "by index", True, [[], [], ["scan"]]),
        ("ten, yes", "by data", True, [[], "Loop"]),
    ],
)
def test_loops(bounds, goes_on, stacks, expected):
    proto, x = loop(bounds, goes_on, stacks), normal(3)
    pairs = [(20, True), (1, True), (0, True), (-1, True), (5, False)]
    assert_agrees(proto, *([x, np.array(n), np.array(on)] for n, on in pairs))
    assert parts(proto, x, np.array(20), np.array(True)) == expected


@pytest.mark.parametrize("stacks", [False, True])
def test_a_loop_on_each_device(stacks, device):
    feeds = [normal(3), np.array(4), np.array(True)]
    assert_agrees(loop("n, on", "always", stacks), feeds, device=device)


@pytest.mark.parametrize(
    "update",
    [
        "t = Concat<axis = 0>(s, x)",
        "at = Unsqueeze(i, axes) end = Add(at, step) h = Slice(x, at, end) "
        "r = ReduceSum(h) t = Add(s, r)",
        "r = NonZero(s) k = Size(r) f = Cast<to = 1>(k) t = Add(s, f)",
    ],
    ids=["growing", "slice by index", "graph break"],
)
def test_a_loop_whose_shapes_depend_on_the_iteration(update):
    proto = loop("n, yes", "always", False, update)
    assert_agrees(proto, *([normal(3), np.array(n), np.array(True)] for n in (2, 12)))


def test_a_shape_from_outside_a_loop_is_specialised_once():
    proto = model("""g (float[3] x, int64 n, int64[1] k) => (float[3] y) {
        y = Loop(n, yes, x) <body = b (int64 i, bool c, float[3] s) => (bool go, float[3] t) {
            go = Identity(c)
            h = Tile(s, k)
            r = ReduceSum(h)
            t = Sub(s, r)
        }>
    }""")
    feeds = [normal(3), np.array(4), np.array([2])]
    assert_agrees(proto, feeds)
    assert parts(proto, *feeds) == [[], ["while_loop"]]


@pytest.mark.parametrize(("bounds", "goes_on"), [("ten, yes", "always"), (", yes", "by index")])
def test_a_loop_of_known_length_has_a_gradient(bounds, goes_on):
    loaded = sd.onnx.load(loop(bounds, goes_on, False))
    slope = sd.grad(lambda x: loaded.apply({}, {"x": x, "n": 0, "on": True})[0].sum())
    power = np.linalg.matrix_power(CONSTANTS["w"], 10 if goes_on == "always" else 11)
    for f in (slope, sd.jit(slope)):
        np.testing.assert_allclose(f(normal(3)), power.sum(1), 1e-4)


@pytest.mark.parametrize(
    ("bounds", "goes_on", "stacks"),
    [
        ("ten, yes", "always", True),
        ("many, yes", "by index", True),
        ("n, on", "always", False),
        ("n, on", "always", True),
        ("n, ", "by data", False),
        ("n, ", "by data", True),
    ],
)
def test_every_kind_of_loop_keeps_the_limit(bounds, goes_on, stacks, monkeypatch):
    """The loops that go by the data would end at once, but have only a count to start with."""
    monkeypatch.setenv("STRIDA_MAX_TURNS", "9")
    session = sd.onnx.InferenceSession(loop(bounds, goes_on, stacks))
    with pytest.raises(sd.ModelError, match="more than 9 turns"):
        fed(session, [normal(3) * 1000, 10, True])


SCAN_BODY = """body = b (float[3] s, float[3] a, float[3] b) => (float[3] t, float[3] u) {
    p = MatMul(s, w)
    t = Add(p, a)
    u = Mul(t, b)
}, num_scan_inputs = 2"""


def test_a_scan_with_axes_and_directions(device):
    proto = model(f"""g (float[3] h, float[n,3] x, float[3,n] z) => (float[3] y, float[3,n] ys) {{
        y, ys = Scan<{SCAN_BODY}, scan_input_axes = [0, 1], scan_input_directions = [1, 0],
                     scan_output_axes = [1], scan_output_directions = [1]>(h, x, z)
    }}""")
    feeds = [[normal(3), normal(n, 3), normal(3, n)] for n in (1, 12)]
    assert_agrees(proto, *feeds, device=device)
    assert parts(proto, *feeds[1]) == [["scan"]]


def batch_scan(lengths):
    text = f"""g (int64[2] n, float[2,3] h, float[2,4,3] x) => (float[] y, float[] ys) {{
        y, ys = Scan<{SCAN_BODY}, directions = [1, 0]>({lengths}, h, x, x)
    }}"""
    return model(text, opset=8)


@pytest.mark.parametrize("lengths", ["n", '""'])
def test_a_scan_of_opset_8(lengths):
    proto, h, x = batch_scan(lengths), normal(2, 3), normal(2, 4, 3)
    assert_agrees(proto, [np.array([2, 4]), h, x])
    assert parts(proto, np.array([2, 4]), h, x) == [["scan"]]


@pytest.mark.parametrize("wrong", [-1, 5])
def test_a_scan_of_opset_8_checks_its_lengths(wrong):
    feeds = {"n": np.array([wrong, 4]), "h": normal(2, 3), "x": normal(2, 4, 3)}
    loaded = sd.onnx.load(batch_scan("n"))
    eagerly = sd.grad(lambda h: loaded.apply({}, feeds | {"h": h})[0].sum())
    for run in (lambda h: loaded.apply({}, feeds), eagerly):
        with pytest.raises(sd.BoundsError, match=f"length is {wrong}"):
            run(feeds["h"])


@pytest.mark.parametrize(
    ("op", "gates", "more"),
    [("RNN", 1, ""), ("GRU", 3, ""), ("GRU", 3, ", linear_before_reset = 1"), ("LSTM", 4, "")],
)
def test_a_recurrent_layer_is_one_scan_for_each_direction(op, gates, more):
    proto = single(
        f'{op}<hidden_size = 4, direction = "bidirectional"{more}>(x, wx, wh, bias)',
        14,
        "float[n,2,3] x",
        wx=normal(2, gates * 4, 3),
        wh=normal(2, gates * 4, 4) / 2,
        bias=normal(2, gates * 8),
    )
    assert_agrees(proto, [normal(40, 2, 3)])
    assert parts(proto, normal(40, 2, 3)) == [["scan", "scan"]]
    loaded = sd.onnx.load(proto)
    slopes = sd.grad(lambda params: loaded.apply(params, {"x": normal(5, 2, 3)})[0].sum())
    compiled, eager = (list(f(loaded.params).values()) for f in (sd.jit(slopes), slopes))
    assert_close(list(map(np.asarray, compiled)), list(map(np.asarray, eager)), 1e-4, 1e-5)


def test_a_merged_decoder_takes_both_branches():
    """As optimum writes it: the first call has an empty cache, later ones an empty cross cache."""
    proto = model_of(
        """g (float[n, t, 4] x, float[n, s, 4] memory, float[n, p, 4] past, float[n, c, 4] cross,
              bool[1] use_cache_branch) => (float[] y, float[] present, float[] present_cross) {
        y, present, present_cross = If(use_cache_branch) <
            then_branch = with_past () => (float[] a, float[] b, float[] c) {
                new = MatMul(x, w)
                b = Concat<axis = 1>(past, new)
                keys = Concat<axis = 1>(b, cross)
                a = Attention<q_num_heads = 2, kv_num_heads = 2>(x, keys, keys)
                c = Identity(nothing)
            },
            else_branch = no_past () => (float[] d, float[] e, float[] f) {
                e = MatMul(x, w)
                f = MatMul(memory, w)
                all = Concat<axis = 1>(e, f)
                d = Attention<q_num_heads = 2, kv_num_heads = 2>(x, all, all)
            }>
        }""",
        23,
        w=normal(4, 4),
        nothing=normal(0, 1, 4),
    )
    memory, empty = normal(2, 5, 4), normal(2, 0, 4)
    first = [normal(2, 3, 4), memory, empty, empty, np.array([False])]
    later = [[normal(2, 1, 4), memory, normal(2, p, 4), memory, np.array([True])] for p in (3, 4)]
    assert_agrees(proto, first, *later, first)
    assert parts(proto, *first) == parts(proto, *later[0]) == [[]]
