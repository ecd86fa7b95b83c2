"""ONNX's RotaryEmbedding and onnxruntime's own, beside onnxruntime."""

import numpy as np
import pytest

import strida as sd
from tests.support.effort import draws
from tests.support.onnx_cases import assert_close
from tests.support.onnx_models import assert_agrees, node_model, normal

INPUTS = {
    "RotaryEmbedding": "x cos sin positions",
    "com.microsoft.RotaryEmbedding": "x positions cos sin",
}
FEEDS = {"x": normal(1, 2, 3, 8), "cos": normal(6, 4), "sin": normal(6, 4, seed=1)}
FEEDS["positions"] = np.array([[0, 5, 2]])


def rotary(op, feeds, **attributes):
    return node_model(op, INPUTS[op], feeds, opset=23, **attributes)


@pytest.mark.parametrize("seed", draws(10))
@pytest.mark.parametrize("op", INPUTS)
def test_random_problems(op, seed):
    rng = np.random.default_rng(seed)
    batch, heads, steps, half = map(int, rng.integers(1, 5, 4))
    is_joined, is_partial, is_interleaved, has_other_positions = rng.random(4) < 0.5
    depth, options = 2 * half + 2 * is_partial, {"interleaved": int(is_interleaved)}
    if is_partial:
        options["rotary_embedding_dim"] = 2 * half
    if is_partial or op == "RotaryEmbedding":
        options["num_heads"] = heads
    shape = (batch, steps, heads * depth) if is_joined else (batch, heads, steps, depth)
    feeds, rows = {"x": normal(*shape), "positions": rng.integers(0, 9, (batch, steps))}, (9,)
    if has_other_positions and op == "RotaryEmbedding":
        rows = feeds.pop("positions").shape
    elif has_other_positions:
        feeds["positions"] = np.array([9 - steps])
    feeds |= {"cos": normal(*rows, half), "sin": normal(*rows, half, seed=1)}
    assert_agrees(rotary(op, feeds, **options), list(feeds.values()))


@pytest.mark.parametrize("op", INPUTS)
def test_bad_feeds_are_explained_and_the_session_goes_on(op, device):
    session = sd.onnx.InferenceSession(rotary(op, FEEDS), device=device)
    wanted = session.run(None, FEEDS)
    for position in (-1, 6):
        with pytest.raises(sd.BoundsError, match=f"rotary table is {position}, but .* 0 to 5"):
            session.run(None, FEEDS | {"positions": np.array([[0, position, 2]])})
    with pytest.raises(sd.ShapeError, match="3 tokens need a position each"):
        session.run(None, FEEDS | {"positions": np.array([[0]])})
    with pytest.raises(sd.ShapeError, match="4 angles in a row, to turn 6 features"):
        session.run(None, FEEDS | {"x": normal(1, 2, 3, 6)})
    assert_close(session.run(None, FEEDS), wanted, 0, 0)


def test_tokens_that_run_past_the_table_from_an_offset():
    feeds = FEEDS | {"positions": np.array([4])}
    with pytest.raises(sd.BoundsError, match="rotary table is 6"):
        sd.onnx.InferenceSession(rotary("com.microsoft.RotaryEmbedding", feeds)).run(None, feeds)


@pytest.mark.parametrize("options", [{"is_packed_batching": 1}, {"scale": 2.0}])
def test_what_is_not_supported_is_named(options):
    model = rotary("com.microsoft.RotaryEmbedding", FEEDS, **options)
    with pytest.raises(sd.ModelError, match=next(iter(options))):
        sd.onnx.InferenceSession(model).run(None, FEEDS)
