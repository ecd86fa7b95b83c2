import numpy as np
import onnx
import pytest

import strida as sd
from strida.core.onnx_types import NAMES, dtype_of
from tests.support.onnx_models import assert_agrees, fed, model_of, normal

X = normal(2, 3)


def scaling():
    return model_of("g (float[n,3] x) => (float[n,3] y) { y = Mul(x, w) }", w=normal(3))


def refusal(source):
    with pytest.raises(sd.ModelError) as caught:
        sd.onnx.load(source)
    return str(caught.value)


def test_one_error_lists_all_that_is_missing():
    message = refusal(
        model_of("""g (float[2] x, bool c) => (string[2] y) {
            a = local.Mystery(x)
            b = Relu<leak = 0.5>(a)
            y = If(c) <then_branch = t () => (string[2] z) { z = StringConcat(b, b) },
                       else_branch = e () => (string[2] z) { z = com.microsoft.Unheard(b) }>
        }""")
    )
    missing = "Relu with the attribute leak, StringConcat, com.microsoft.Unheard, local.Mystery"
    assert message.endswith(f"{missing}, the type string")


def test_a_model_may_be_cut_before_what_is_missing():
    model = model_of(
        "g (float[2] x, float[2] z) => (float[2] y) { a = Neg(x)  y = local.Odd(a, z) }"
    )
    assert sd.onnx.load(model, outputs=["a"]).apply({}, {"x": [1, 2]})[0].tolist() == [-1, -2]
    with pytest.raises(sd.ModelError, match="no values named"):
        sd.onnx.load(model, outputs=["b"])


def test_a_file_that_is_cut_anywhere_is_refused():
    model = scaling()
    del model.opset_import[1:]
    content = model.SerializeToString()
    for length in range(len(content)):
        assert "cut short" in refusal(content[:length])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, y)  y = Neg(a)", "form a cycle"),
        ("y = Add(x, nowhere)", "nothing in it makes the values ['nowhere']"),
        ("y = Neg(x)  y = Abs(x)", "made twice"),
        ("y = Add(x)", "wrong inputs"),
        ("y = MaxPool(x)", "kernel_shape"),
    ],
)
def test_a_malformed_graph(body, message):
    assert message in refusal(model_of(f"g (float[2] x) => (float[2] y) {{ {body} }}"))


def test_nodes_may_come_in_any_order():
    assert_agrees(model_of("g (float[2,3] x) => (float[2,3] y) { y = Exp(a)  a = Neg(x) }"), [X])


@pytest.mark.parametrize("dims", [[4], [2], [-1], [2**40, 2**40]])
def test_a_tensor_of_another_size_than_declared(dims):
    model = scaling()
    model.graph.initializer[0].dims[:] = dims
    assert "tensor 'w' is declared" in refusal(model)


def test_what_exporters_write():
    model = model_of(
        "g (float[n,3] x, float[3] w) => (float[n,3] y) { y = Mul(x, w) }", w=normal(3)
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    model.opset_import.add(domain="never.used", version=7)
    session = sd.onnx.InferenceSession(model)
    assert [(x.name, x.shape, x.type) for x in session.get_inputs()] == [
        ("x", [None, 3], "tensor(float)")
    ]
    np.testing.assert_array_equal(fed(session, [X])[0], X * normal(3))
    np.testing.assert_array_equal(session.run(None, {"x": X, "w": X[0]})[0], X * X[0])


def test_local_functions_with_attributes_and_subgraphs():
    model = model_of("""
        g (float[2,3] x, bool c) => (float[2,3] y) {
            a = local.Outer<slope = 0.3>(x, c)
            y = local.Outer<slope = 0.5>(a, c)
        }
        <domain: "local", opset_import: ["": 17, "local": 1]>
        Outer <slope> (x, c) => (y) {
            a = local.Inner<alpha: float = @slope>(x)
            y = If(c) <then_branch = t () => (float[2,3] z) { z = Add(a, x) },
                       else_branch = e () => (float[2,3] z) { z = Neg(a) }>
        }
        <domain: "local", opset_import: ["": 17]>
        Inner <alpha> (x) => (y) { y = LeakyRelu<alpha: float = @alpha>(x) }""")
    assert_agrees(model, [X, np.array(True)], [X, np.array(False)])


def test_a_function_that_calls_itself():
    model = model_of("""g (float[2] x) => (float[2] y) { y = local.F(x) }
        <domain: "local", opset_import: ["local": 1]> F (x) => (y) { y = local.F(x) }""")
    assert "calls itself" in refusal(model)


@pytest.fixture
def external(tmp_path):
    """Saves a model whose weights are said to be at some place."""
    (folder := tmp_path / "model").mkdir()
    for place in (folder / "weights", tmp_path / "secret"):
        place.write_bytes(bytes(4) + normal(3).tobytes())
    (folder / "link").symlink_to(tmp_path / "secret")

    def save(location, offset=4):
        weights = (model := scaling()).graph.initializer[0]
        onnx.external_data_helper.set_external_data(weights, str(location), offset)
        weights.ClearField("raw_data")
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        return folder / "model.onnx"

    return save


def test_external_data(external, tmp_path):
    np.testing.assert_array_equal(
        fed(sd.onnx.InferenceSession(external("weights")), [X])[0], X * normal(3)
    )
    for outside in ("../secret", tmp_path / "secret", "link"):
        assert "outside the model's folder" in refusal(external(outside))
    assert "missing" in refusal(external("absent"))
    assert "needs 12 bytes" in refusal(external("weights", offset=8))
    assert "from its path" in refusal(external("weights").read_bytes())


@pytest.mark.parametrize("name", [b"Relu", b"between"])
def test_a_name_that_is_not_text(name):
    model = model_of("g (float[2] x) => (float[2] y) { between = Relu(x)  y = Neg(between) }")
    assert "damaged" in refusal(model.SerializeToString().replace(name, name[:-1] + b"\xff"))


@pytest.mark.parametrize("code", NAMES)
def test_tensors_that_list_their_numbers(code):
    values = np.array([0, 1, 1, 100]).astype(dtype_of(code))
    model = model_of("g () => (float[4] y) { y = Cast<to = 1>(w) }")
    model.graph.initializer.append(onnx.helper.make_tensor("w", code, [4], values))
    assert sd.onnx.load(model).apply({}, {})[0].tolist() == values.astype(float).tolist()


def doubling(levels, twice, last="y = Neg(x)"):
    """Each function uses the one below it twice."""
    head = '<domain: "local", opset_import: ["": 18, "local": 1]>'
    bodies = [last, *(twice.replace("BELOW", f"local.F{n}") for n in range(levels))]
    functions = (f"{head} F{n} (x) => (y) {{ {body} }}" for n, body in enumerate(bodies))
    graph = f"g (float[1] x) => (float[1] y) {{ y = local.F{levels}(x) }}"
    return model_of("\n".join([graph, *functions]), 18)


IN_A_ROW = "h = BELOW(x) y = BELOW(h)"
IN_BRANCHES = """y = If(x) <then_branch = t () => (float[1] a) { a = BELOW(x) },
                            else_branch = e () => (float[1] b) { b = BELOW(x) }>"""


def passing_a_wide_subgraph():
    """The subgraph is written out wherever a function refers to it."""
    branches = "y = If(x) <then_branch: graph = @body, else_branch: graph = @body>"
    model = doubling(11, IN_A_ROW.replace("(", "<body: graph = @body>("), branches)
    nodes = [onnx.helper.make_node("Neg", ["x"], [f"v{n}"]) for n in range(300)]
    body = onnx.helper.make_graph(nodes, "body", [], [])
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("body", body))
    return model


@pytest.mark.parametrize(
    "model",
    [
        doubling(25, IN_A_ROW),
        doubling(14, IN_BRANCHES, " ".join(f"v{n} = Neg(x)" for n in range(70)) + " y = Neg(x)"),
        doubling(17, IN_A_ROW, "y = HannWindow(x)"),  # Only ONNX's function takes it past.
        passing_a_wide_subgraph(),
    ],
    ids=["calls", "branches", "ONNX's function", "subgraph attribute"],
)
def test_too_many_nodes_are_refused_before_any_is_written_out(model, monkeypatch):
    monkeypatch.delattr("strida.onnx.reading._Reader.write_out")
    assert "more than 1000000 nodes" in refusal(model)


def test_a_function_that_calls_itself_in_its_branches():
    assert "calls itself" in refusal(doubling(1, IN_BRANCHES.replace("BELOW", "local.F1")))


def test_functions_may_nest_up_to_the_limit():
    assert_agrees(doubling(31, "y = BELOW(x)"), [normal(1)])
    assert "nest over 32 deep" in refusal(doubling(32, "y = BELOW(x)"))
