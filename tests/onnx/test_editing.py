"""Fine-tuning: `replace_head`, `any_batch` and `save`, checked in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import parser
from torch import nn

import strida as sd
from benchmarks import models, torch_networks
from tests.support.graphs import assert_same

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 3, 32, 32)).astype("f4")


def written(signature, body):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> g {signature} {{ {body} }}')


def exported(network, path):
    """PyTorch folds batch norm into the convolutions, and fixes the batch at one."""
    torch.onnx.export(network.eval(), (torch.tensor(X[:1]),), path, dynamo=False, input_names=["x"])
    return path


def assert_saves_right(model, params, path, x=X):
    model.save(path, params)
    onnx.checker.check_model(path, full_check=True)
    feeds = {model.inputs[0].name: x}
    assert_same(
        model.apply(params, feeds), onnxruntime.InferenceSession(path).run(None, feeds), slack=5
    )
    assert_same(sd.onnx.load(path).params.values(), (model.params | params).values(), slack=0)


def fine_tuned(model, x, labels):
    optimiser, name = sd.optim.AdamW(1e-4), model.inputs[0].name

    def loss(params, x):
        return sd.nn.cross_entropy(model.apply(params, {name: x})[0], labels)

    @sd.jit
    def step(params, state, x):
        value, grads = sd.value_and_grad(loss)(params, x)
        return value, *optimiser.update(params, grads, state)

    params, state, losses = model.params, optimiser.init(model.params), []
    for _ in range(6):
        value, params, state = step(params, state, x)
        losses.append(float(value))
    assert losses[-1] < losses[0]
    return params


@pytest.mark.slow
def test_resnet18(tmp_path):
    original = sd.onnx.load(models.resnet(18))
    model = original.replace_head(7)
    assert model.outputs[0].shape == ["n", 7] and original.params["fc.bias"].shape == (1000,)
    assert_saves_right(model, fine_tuned(model, X, [0, 6, 2, 3]), tmp_path / "tuned.onnx")


@pytest.mark.long
def test_a_classifier_whose_weights_are_constant_nodes(tmp_path):
    model, x = (
        sd.onnx.load(models.rapidocr("cls")).replace_head(3),
        RNG.normal(size=(4, 3, 48, 192)).astype("f4"),
    )
    assert_saves_right(model, fine_tuned(model, x, [0, 1, 2, 1]), tmp_path / "tuned.onnx", x)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_gradients_of_an_export_with_folded_batch_norm(tmp_path):
    torch.manual_seed(0)
    network = nn.Sequential(
        torch_networks.Residual(3, 6), nn.Hardswish(), *torch_networks.head(6, 5)
    )
    model = sd.onnx.load(exported(network, tmp_path / "m.onnx"), any_batch=True)
    assert "BatchNormalization" not in {
        n.op_type for n in onnx.load(tmp_path / "m.onnx").graph.node
    }
    grads, dx = sd.grad(lambda p, x: sd.sum(model.apply(p, {"x": x})[0] ** 2), (0, 1))(
        model.params, X
    )
    network(x := torch.tensor(X, requires_grad=True)).square().sum().backward()
    assert_same([dx * 1e4, grads["4.weight"]], [x.grad * 1e4, network[4].weight.grad], slack=5)
    model = model.replace_head(2)
    assert_saves_right(model, fine_tuned(model, X, [0, 1, 1, 0]), tmp_path / "tuned.onnx")


CONSTANT_NODES = written(
    "(float[1, 2] x) => (float[1, 3] y)",
    """w = Constant<value = float[2, 3] {1, 2, 3, 4, 5, 6}>()
    b = Constant<value_floats = [1.0, 2.0, 3.0]>()
    shape = Constant<value_ints = [1, 3]>()
    product = MatMul(x, w) sum = Add(b, product) flat = Reshape(sum, shape) y = Softmax(flat)""",
)
CONVOLUTION_HEAD = written(
    "(float[1, 2, 2, 2] x) => (float[1, 2, 1, 1] y) <float[2, 2, 1, 1] w = {1, 2, 3, 4}>",
    "a = Conv(x, w) same = Identity(w) b = Conv(a, same) c = Relu(b) y = GlobalAveragePool(c)",
)


TRANSPOSED_HEAD = written(
    "(float[1, 2, 3] x) => (float[1, 1, 4] y) <float[4] flat = {1, 2, 3, 4}, float[1] b = {1}>",
    "shape = Constant<value_ints = [2, 1, 2]>() w = Reshape(flat, shape) "
    "y = ConvTranspose(x, w, b)",
)


@pytest.mark.parametrize(
    ("source", "shape"),
    [(CONSTANT_NODES, (6, 5)), (CONVOLUTION_HEAD, (6, 5, 1, 1)), (TRANSPOSED_HEAD, (6, 5, 4))],
)
def test_other_heads(source, shape, tmp_path):
    model = sd.onnx.load(source, any_batch=True).replace_head(5, seed=1)
    x = RNG.normal(size=(6, *model.inputs[0].shape[1:])).astype("f4")
    assert model.apply({}, {"x": x})[0].shape == shape and len(model.params) == 2
    assert_saves_right(
        model, {name: w + 1 for name, w in model.params.items()}, tmp_path / "m.onnx", x
    )


def test_a_head_follows_its_seed_and_leaves_shared_weights_alone():
    heads = [sd.onnx.load(CONVOLUTION_HEAD).replace_head(4, seed=n).params for n in (0, 0, 1)]
    first, again, other = (each["same"].tolist() for each in heads)
    assert first == again != other and heads[0]["w"].reshape(-1).tolist() == [1, 2, 3, 4]


def test_saving_keeps_the_nodes_and_brings_in_external_data(tmp_path):
    source = onnx.load_from_string(models.resnet(18))
    source.doc_string, nodes = "kept", list(source.graph.node)
    onnx.save(source, tmp_path / "m.onnx", save_as_external_data=True, location="data")
    model = sd.onnx.load(tmp_path / "m.onnx")
    (tmp_path / "data").unlink()
    assert_saves_right(model, {}, tmp_path / "m.onnx")
    saved = onnx.load(tmp_path / "m.onnx")
    assert list(saved.graph.node) == nodes and saved.doc_string == "kept"


def test_a_cut_model_is_saved_cut(tmp_path):
    sd.onnx.load(CONSTANT_NODES, outputs=["product"]).save(path := tmp_path / "m.onnx")
    assert [node.op_type for node in onnx.load(path).graph.node] == ["Constant", "MatMul"]
    onnx.checker.check_model(path, full_check=True)
    (y,) = onnxruntime.InferenceSession(path).run(None, {"x": np.float32([[1, 1]])})
    assert y.tolist() == [[5, 7, 9]]


def test_refusals(tmp_path):
    model, signature = sd.onnx.load(CONSTANT_NODES), "(float[1, 2] x) => (float[1, 2] y)"
    scaled = written(
        f"{signature} <float[2, 2] w = {{1, 2, 3, 4}}>", "a = MatMul(x, w) y = Mul(a, x)"
    )
    for call, message in [
        (lambda: model.replace_head(0), "replace_head: n"),
        (
            lambda: sd.onnx.load(written(signature, "y = Relu(x)")).replace_head(2),
            "no Conv, .* node leads",
        ),
        (lambda: sd.onnx.load(scaled).replace_head(3), r"followed by Mul.*outputs=\['a'\]"),
        (lambda: model.save(tmp_path / "m", {"w": np.ones(3, "f4")}), "weight 'w' has shape"),
        (lambda: model.save(tmp_path / "m", {"v": np.ones(3, "f4")}), "no weight named 'v'"),
        (lambda: model.save(tmp_path / "absent" / "m", {}), "cannot write"),
    ]:
        with pytest.raises(sd.StridaError, match=message):
            call()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "tail", ["y = Concat<axis = 1>(a, a)", "y = Gather<axis = 1>(a, n)", "y = Reshape(a, n)"]
)
def test_a_head_is_not_replaced_before_what_counts_on_its_size(tail):
    constants = "<float[1, 2] w = {1, 2}, int64[3] n = {-1, 1, 1}>"
    source = written(f"(float[1, 1] x) => (float[] y) {constants}", f"a = MatMul(x, w) {tail}")
    with pytest.raises(sd.ModelError, match="may depend on the 2 outputs"):
        sd.onnx.load(source).replace_head(3)


def test_tensors_that_the_exporter_merged_are_trained_apart(tmp_path):
    source = written(
        "(float[2, 1] x) => (float[2, 1] y) <float[1] scale = {1}, float[1] shift = {0}>",
        "mean = Identity(shift) var = Identity(scale) "
        "y = BatchNormalization(x, scale, shift, mean, var)",
    )
    model, x = sd.onnx.load(source), np.float32([[1], [2]])
    grads = sd.grad(lambda params: sd.sum(model.apply(params, {"x": x})[0]))(model.params)
    assert {name: round(g.item(), 3) for name, g in grads.items()} == {"scale": 3, "shift": 2}
    assert_saves_right(model, grads, tmp_path / "m.onnx", x)


@pytest.mark.parametrize(
    "body", ["q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)", "y = Unique(x)"]
)
def test_an_operator_with_no_gradient_is_named(body):
    model = sd.onnx.load(written("(float[2] x) => (float[] y) <float s = {0.1}>", body))
    with pytest.raises(sd.TracingError, match=r"(QuantizeLinear|Unique) node .*no gradient"):
        sd.grad(lambda x: sd.sum(model.apply({}, {"x": x})[0]))(np.float32([1, 2]))


@pytest.mark.parametrize(
    "body",
    [
        "t = Transpose<perm = [1, 0, 2]>(x) y = Reshape(t, shape)",
        "y = Gather(x, first)",
        "m = ReduceMean<axes = [0]>(x) y = Add(x, m)",
    ],
)
def test_any_batch_refuses_a_model_that_would_mix_samples(body):
    constants = "<int64[3] shape = {1, 4, 3}, int64 first = {0}>"
    with pytest.raises(sd.ModelError, match="any_batch does not suit"):
        sd.onnx.load(
            written(f"(float[1, 4, 3] x) => (float[] y) {constants}", body), any_batch=True
        )


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Transpose<perm = [1, 0, 2]>(x)", (4, 5, 3)),
        ("y = ReduceSum<keepdims = 0>(x)", ()),
        ("y = RandomUniformLike(x)", (5, 4, 3)),
    ],
)
def test_any_batch_accepts_outputs_that_are_not_one_row_for_each_sample(body, shape):
    model = sd.onnx.load(written("(float[1, 4, 3] x) => (float[] y)", body), any_batch=True)
    assert model.apply({}, {"x": np.ones((5, 4, 3), "f4")})[0].shape == shape
