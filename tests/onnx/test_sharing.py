"""Weights that an exporter merged train apart, and tied ones as one."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import strida as sd
from tests.support.onnx_models import from_pytorch, in_onnxruntime, model_of, normal

X, TARGET = normal(2, 4, 6), normal(2, 4, 6, seed=1)


def loss(model, params):
    return sd.mean((model.apply(params, {"x": X})[0] - TARGET) ** 2)


def stepped(model, params):
    grads = sd.grad(lambda p: loss(model, p))(params)
    return {name: w - 0.5 * grads[name] for name, w in params.items()}


def assert_gives(model, params, expected):
    np.testing.assert_allclose(model.apply(params, {"x": X})[0], expected, atol=2e-5)


def without_identities(source):
    """As an optimiser leaves it: the merged tensors are one initializer."""
    merged = {n.output[0]: n.input[0] for n in source.graph.node if n.op_type == "Identity"}
    nodes = [node for node in source.graph.node if node.op_type != "Identity"]
    for node in nodes:
        node.input[:] = [merged.get(name, name) for name in node.input]
    del source.graph.node[:]
    source.graph.node.extend(nodes)
    return source


def fresh_norms():
    twice = nn.LayerNorm(6)
    layers = [nn.LayerNorm(6), nn.Linear(6, 6), twice, nn.Tanh(), twice, nn.LayerNorm(6)]
    return nn.Sequential(*layers, nn.BatchNorm1d(4), nn.Tanh(), nn.BatchNorm1d(4))


def tied_layers():
    block = nn.Sequential(nn.Linear(6, 6), nn.GroupNorm(2, 4))
    first, second = (nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) for _ in range(2))
    for one, other in zip(first, second, strict=True):
        other.weight = one.weight
    return nn.Sequential(first, block, block, second)


def cloned_layers():
    layer = nn.TransformerEncoderLayer(6, 2, 8, batch_first=True)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


@pytest.mark.parametrize(
    ("build", "change"),
    [
        (fresh_norms, None),
        (fresh_norms, without_identities),
        (tied_layers, None),
        (cloned_layers, None),
    ],
)
def test_a_step_is_pytorchs_and_is_saved(build, change, tmp_path):
    torch.manual_seed(0)
    source = from_pytorch(network := build(), X)
    model = sd.onnx.load(change(source) if change else source)
    assert len(model.params) == len(list(network.parameters()))
    params = stepped(model, model.params)
    nn.functional.mse_loss(network(torch.tensor(X)), torch.tensor(TARGET)).backward()
    torch.optim.SGD(network.parameters(), 0.5).step()
    expected = network(torch.tensor(X)).detach().numpy()
    assert_gives(model, params, expected)
    model.save(path := tmp_path / "m.onnx", params)
    onnx.checker.check_model(path, full_check=True)
    np.testing.assert_allclose(in_onnxruntime(path.read_bytes(), X)[0], expected, atol=2e-5)
    assert sd.onnx.load(path).params.keys() == params.keys()


def shared():
    return model_of(
        """g (float[2,4,6] x) => (float[2,4,6] y) {
            a = LayerNormalization(x, ones, zeros) b = MatMul(a, w) c = Mul(b, scale)
            d = LayerNormalization(c, ones, zeros) same = Identity(w) e = MatMul(d, same)
            f = MatMul(e, w) y = Add(f, zeros)
        }""",
        ones=np.ones(6, "f4"),
        zeros=np.zeros(6, "f4"),
        w=normal(6, 6) / 3,
        scale=np.float32([0.5]),
    )


def test_only_ones_and_zeros_are_split_and_each_can_be_frozen():
    model = sd.onnx.load(shared())
    assert set(model.params) == {
        "ones#1of2",
        "ones#2of2",
        "zeros#1of3",
        "zeros#2of3",
        "zeros#3of3",
        "w",
    }
    changed = {"ones#1of2": normal(6)}
    assert_gives(model, changed, model.apply(model.params | changed, {"x": X})[0])


def test_the_notes_of_the_newer_exporter_tell_clones_from_ties():
    source = model_of(
        """g (float[2,4,6] x) => (float[2,4,6] y) {
            a = MatMul(x, val_0) b = MatMul(a, val_0) c = MatMul(b, val_0)
            d = LayerNormalization(c, g) e = LayerNormalization(d, g) f = LayerNormalization(e, g)
            y = Add(f, table)
        }""",
        val_0=normal(6, 6),
        g=np.ones(6, "f4"),
        table=normal(4, 6),
    )
    arguments = ["%p_first", "%p_second", "%p_first", "%p_g", "%p_g", "None", "%b_table"]
    for node, argument in zip(source.graph.node, arguments, strict=True):
        node.metadata_props.add(key="pkg.torch.onnx.fx_node", value=f"(args = (%x, {argument}))")
    assert set(sd.onnx.load(source).params) == {"val_0#1of2", "val_0#2of2", "g#1of2"}


def test_a_checkpoint_with_the_names_in_the_file_resumes(tmp_path):
    """It has one entry for all that were merged, and values for a scale and a tied copy."""
    source, optimiser = shared(), sd.optim.AdamW()
    saved = {
        tensor.name: onnx.numpy_helper.to_array(tensor) + normal(*tensor.dims, seed=n) / 9
        for n, tensor in enumerate(source.graph.initializer)
    } | {"same": normal(6, 6, seed=7) / 3}
    state = optimiser.update(saved, saved, optimiser.init(saved))[1]
    sd.save_checkpoint(path := tmp_path / "run", {"params": saved, "state": state})
    model = sd.onnx.load(source)
    del source.graph.initializer[:], source.graph.node[4]
    source.graph.initializer.extend(onnx.numpy_helper.from_array(w, n) for n, w in saved.items())
    (expected,) = in_onnxruntime(source, X)
    assert_gives(model, sd.load_checkpoint(path)["params"], expected)

    like = {"params": dict(model.params), "state": optimiser.init(model.params)}
    for _ in range(2):
        run = sd.load_checkpoint(path, like=like)
        assert_gives(model, run["params"], expected)
        np.testing.assert_array_equal(run["state"]["mean"]["ones#2of2"], state["mean"]["ones"])
        optimiser.update(run["params"], run["params"], run["state"])
        sd.save_checkpoint(path, run)


def test_copies_that_are_frozen_or_cut_off_get_the_stored_weight(tmp_path):
    saved = {"ones": normal(6), "zeros": normal(6, seed=1), "w": normal(6, 6) / 3}
    sd.save_checkpoint(path := tmp_path / "run", saved)
    for model in (sd.onnx.load(shared()), sd.onnx.load(shared(), outputs=["c"])):
        like = {name: w for name, w in model.params.items() if "#2" not in name}
        loaded = sd.load_checkpoint(path, like)
        assert_gives(model, loaded, model.apply(saved, {"x": X})[0])
    with pytest.raises(sd.ArgumentError, match="no weight named 'ones#3of2'"):
        model.apply({"ones#3of2": normal(6)}, {"x": X})
