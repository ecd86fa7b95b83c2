import numpy as np
import onnxruntime
import pytest
import torch

import strida as sd
from tests.support.onnx_models import normal

KEEP = normal(2, 1, 7, 9, seed=5) > -0.5
KEEP[1, 0, 3] = False
CASES = {
    "plain": (4, None, {}),
    "causal and scaled": (4, None, {"causal": True, "scale": np.float64(0.7)}),
    "grouped": (2, None, {"causal": True}),
    "one head of keys": (1, KEEP, {}),
    "a closed row": (2, KEEP, {}),
    "a mask and causal": (2, np.arange(9) >= 2, {"causal": True}),
    "a bias for each head": (2, normal(4, 7, 9, seed=6), {}),
}


def inputs(groups, dtype="f4"):
    shapes = (2, 4, 7, 16), (2, groups, 9, 16), (2, groups, 9, 5)
    return [normal(*shape, seed=n).astype(dtype) for n, shape in enumerate(shapes)]


def in_torch(q, k, v, mask=None, causal=False, scale=None):
    if mask is not None and causal:
        mask, causal = mask & torch.ones(7, 9, dtype=bool).tril(), False
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
    )


@pytest.mark.parametrize("wrap", [lambda f: f, sd.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(("groups", "mask", "options"), CASES.values(), ids=CASES)
def test_values_and_gradients_are_pytorchs(groups, mask, options, wrap):
    arrays = inputs(groups)
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    expected = in_torch(*tensors, None if mask is None else torch.tensor(mask), **options)
    y = sd.nn.attention(*arrays, mask, **options)
    np.testing.assert_allclose(np.asarray(y), expected.detach().numpy(), atol=1e-5, strict=True)

    def loss(q, k, v):
        return sd.sum(sd.nn.attention(q, k, v, mask, **options) ** 2)

    wanted = torch.autograd.grad((expected**2).sum(), tensors)
    for ours, theirs in zip(wrap(sd.grad(loss, (0, 1, 2)))(*arrays), wanted, strict=True):
        np.testing.assert_allclose(np.asarray(ours), theirs.numpy(), atol=1e-4, strict=True)


def test_a_bias_has_a_gradient_on_every_device(device):
    arrays = [*inputs(2), normal(4, 7, 9)]
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    wanted = torch.autograd.grad((in_torch(*tensors) ** 2).sum(), tensors)
    f = sd.jit(sd.grad(lambda *xs: sd.sum(sd.nn.attention(*xs) ** 2), (0, 1, 2, 3)))
    results = f(*(sd.asarray(x, device=device) for x in arrays))
    for ours, theirs in zip(results, wanted, strict=True):
        np.testing.assert_allclose(np.asarray(ours.on("cpu")), theirs.numpy(), atol=1e-4)


@pytest.mark.parametrize(("dtype", "error"), [("f2", 2e-3), ("f8", 1e-12)])
def test_it_keeps_the_type(dtype, error):
    arrays = inputs(2, dtype)
    expected = in_torch(*(torch.tensor(x).double() for x in arrays)).numpy().astype(dtype)
    y = np.asarray(sd.nn.attention(*arrays))
    np.testing.assert_allclose(y, expected, atol=error, strict=True)


@pytest.mark.parametrize(("queries", "keys"), [(0, 3), (3, 0), (1, 1)])
def test_few_steps(queries, keys):
    q, k, v = normal(2, queries, 4), normal(2, keys, 4), np.ones((2, keys, 5), "f4")
    y = np.asarray(sd.nn.attention(q, k, v, causal=True))
    np.testing.assert_allclose(y, np.full((2, queries, 5), min(keys, 1), "f4"), strict=True)
    assert not np.asarray(sd.grad(lambda q: sd.sum(sd.nn.attention(q, k, v)))(q)).any()


def test_a_nan_in_a_query_shows():
    q, k, v = inputs(4)
    q[0, 1, 2, 3] = np.nan
    is_nan = np.isnan(np.asarray(sd.nn.attention(q, k, v, KEEP)))
    assert is_nan[0, 1, 2].all()
    assert is_nan.sum() == 5


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("steps", [1_000, 10_000])
def test_memory_is_linear_in_the_length(steps, is_padded):
    x, mask = np.zeros((1, 2, steps, 16), "f4"), np.ones(steps, bool) if is_padded else None

    def loss(q, k, v, mask):
        return sd.sum(sd.nn.attention(q, k, v, mask, causal=True) ** 2)

    for f in (loss, sd.grad(loss, (0, 1, 2))):
        program = sd.jit(f).program(x, x, x, mask)
        assert program.arena_bytes + constant_bytes(program) < 5 * x.nbytes


def constant_bytes(program):
    return sum(x.nbytes for x in program._compiled.for_dense_inputs().program.constants)


def test_one_graph_serves_every_length_and_is_saved_and_exported(tmp_path):
    g = sd.Graph()
    q, k = g.input("q", ("b", 4, "n", 16)), g.input("k", ("b", 2, "m", 16))
    g.output("y", sd.nn.attention(q, k, k, causal=True))
    g.output("dq", sd.grad(lambda q: sd.sum(sd.nn.attention(q, k, k) ** 2))(q))
    g.compile().save(tmp_path / "saved")
    program = sd.load(tmp_path / "saved")
    session = onnxruntime.InferenceSession(g.to_onnx().SerializeToString())
    for batch, queries, keys in [(2, 30, 40), (1, 1, 300), (3, 5, 5)]:
        feeds = {"q": normal(batch, 4, queries, 16), "k": normal(batch, 2, keys, 16, seed=1)}
        for ours, theirs in zip(program.run(feeds).values(), session.run(None, feeds), strict=True):
            np.testing.assert_allclose(np.asarray(ours), theirs, atol=1e-4)


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([(4,), (3, 4), (3, 4)], "axes of steps"),
        ([(2, 4), (3, 5), (3, 4)], "features of q"),
        ([(2, 4), (3, 4), (2, 4)], "steps of v"),
        ([(5, 2, 4), (2, 3, 4), (2, 3, 4)], "5 heads of q cannot share"),
        ([(2, 4), (3, 4), (3, 4), (2, 5)], r"\(2, 5\)"),
        ([(4, 2, 4), (2, 3, 4), (2, 3, 4), (2, 2, 3)], r"mask of shape \(2, 2, 3\)"),
    ],
)
def test_shapes_that_do_not_fit_are_refused(shapes, message):
    with pytest.raises(sd.ShapeError, match=message):
        sd.nn.attention(*(normal(*shape) for shape in shapes))


def test_a_mask_of_integers_is_refused():
    with pytest.raises(sd.DTypeError, match="bools, or floats"):
        sd.nn.attention(*inputs(4), KEEP.astype(int))


def test_keys_and_values_may_differ_in_their_heads():
    q, k, v = inputs(2)
    expected = in_torch(*map(torch.tensor, (q, k[:, :1], v))).numpy()
    np.testing.assert_allclose(np.asarray(sd.nn.attention(q, k[:, :1], v)), expected, atol=1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, mask: sd.nn.attention(x.mT.copy().mT[:, ::2], x[:, ::2], x),
        lambda x, mask: sd.nn.attention(x, x, x, mask),
        lambda x, mask: sd.nn.attention(x, x, sd.stack([x, -x])),
    ],
    ids=["strided queries", "a wider mask", "wider values"],
)
def test_no_layout_or_broadcast_stores_the_scores(f):
    x, mask = normal(500, 8), normal(3, 1, 500) > 0
    assert sd.jit(f).program(x, mask).arena_bytes < 10 * x.nbytes
    expected = np.asarray(f(sd.asarray(x, dtype="f8"), mask))
    np.testing.assert_allclose(np.asarray(sd.jit(f)(x, mask)), expected, atol=1e-5)
