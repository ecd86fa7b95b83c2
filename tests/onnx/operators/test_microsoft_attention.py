"""GroupQueryAttention and MultiHeadAttention, beside onnxruntime's."""

import numpy as np
import pytest

import strida as sd
from tests.support.dynamic import counting, guarded_memory
from tests.support.effort import draws
from tests.support.onnx_cases import assert_close
from tests.support.onnx_models import fed, in_onnxruntime, model_of, node_model, normal

GQA, MHA = "com.microsoft.GroupQueryAttention", "com.microsoft.MultiHeadAttention"
GQA_INPUTS = (
    "q k v past_k past_v last total cos sin positions bias sinks "
    "k_scale v_scale q_norm_weight k_norm_weight query_seqlens"
)
MHA_INPUTS = "q k v bias mask score_bias past_k past_v past_sequence_length cache_indirection"
PHASES = ["first prompt", "later prompt", "token"]


def gqa(feeds, **attributes):
    return node_model(GQA, GQA_INPUTS, feeds, 3, **attributes)


def mha(feeds, outputs=3, **attributes):
    return node_model(MHA, MHA_INPUTS, feeds, outputs, **attributes)


def run(model, feeds, device=None):
    with guarded_memory():
        return sd.onnx.InferenceSession(model, device=device).run(None, feeds)


def step_of(batch=2, steps=1, past=5, capacity=None, heads=4, kv_heads=2):
    """The feeds for sequences of one length, with heads of 16."""
    cache = batch, kv_heads, past if capacity is None else capacity, 16
    return {
        "q": normal(batch, steps, heads * 16),
        "k": normal(batch, steps, kv_heads * 16, seed=1),
        "v": normal(batch, steps, kv_heads * 16, seed=2),
        "past_k": normal(*cache, seed=3),
        "past_v": normal(*cache, seed=4),
        "last": np.full(batch, past + steps - 1, np.int32),
        "total": np.array(past + steps, np.int32),
    }


def tables(rows=32, width=8):
    angles = normal(rows, width) * 3
    return {"cos": np.cos(angles), "sin": np.sin(angles)}


def random_gqa(rng, phase):
    def maybe():
        return rng.random() < 0.4

    batch = 1 if phase == "later prompt" else int(rng.integers(1, 4))
    steps = 1 if phase == "token" else int(rng.integers(2, 7))
    past = 0 if phase == "first prompt" else int(rng.integers(1, 20))
    total, kv_heads = past + steps, int(rng.integers(1, 3))
    options = {"kv_num_heads": kv_heads, "num_heads": (heads := kv_heads * int(rng.integers(1, 4)))}
    capacity = total + int(rng.integers(3)) if maybe() else past
    feeds = step_of(batch, steps, past, capacity, heads, kv_heads)
    feeds["last"][1:] = rng.integers(0, total, batch - 1)
    if not capacity and maybe():
        del feeds["past_k"], feeds["past_v"]
    if maybe():
        feeds["q"] = np.concatenate([feeds["q"], feeds.pop("k"), feeds.pop("v")], axis=2)
    if not maybe():
        options |= {"do_rotary": 1, "rotary_interleaved": int(maybe())}
        feeds |= tables()
        if maybe():
            feeds["positions"] = rng.integers(0, 20, (batch, steps))
    if maybe():
        feeds["bias"] = normal(batch if maybe() else 1, heads if maybe() else 1, steps, total)
    if rng.random() < 0.2:
        feeds["sinks"] = normal(heads)
    choices = {"local_window_size": int(rng.integers(1, 5)), "softcap": 1.5, "scale": 0.4}
    options |= {name: value for name, value in choices.items() if maybe()}
    if "local_window_size" not in options and maybe():
        options["causal"] = 0
    return feeds, options | {"smooth_softmax": int(rng.random() < 0.2)}


@pytest.mark.parametrize("seed", draws(8))
@pytest.mark.parametrize("phase", PHASES)
def test_group_query_attention(phase, seed):
    feeds, options = random_gqa(np.random.default_rng([seed, len(phase)]), phase)
    model = gqa(feeds, **options)
    found, wanted = run(model, feeds), in_onnxruntime(model, *feeds.values())
    assert np.isfinite(found[0]).all()
    is_token = (np.arange(found[0].shape[1]) <= feeds["last"][:, None])[..., None]
    found[0], wanted[0] = (np.where(is_token, y, 0) for y in (found[0], wanted[0]))
    assert_close(found, wanted, 1e-4, 1e-5)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_heads_that_are_partly_turned_on_every_device(dtype, device):
    feeds = step_of(heads=2, kv_heads=1) | tables()
    feeds = {n: np.tile(x, 2) if n[-1] in "qkv" else x for n, x in feeds.items()}
    feeds = {n: x.astype(dtype) if x.dtype.kind == "f" else x for n, x in feeds.items()}
    model = gqa(feeds, num_heads=2, kv_num_heads=1, do_rotary=1)
    slack = 1e-5 if dtype == np.float32 else 5e-3
    assert_close(run(model, feeds, device), in_onnxruntime(model, *feeds.values()), slack, slack)


@pytest.mark.parametrize("phase", PHASES)
def test_gradients_of_group_query_attention(phase):
    steps, past = {"first prompt": (3, 0), "later prompt": (2, 3), "token": (1, 3)}[phase]
    feeds = step_of(1, steps, past) | {"sinks": normal(4)} | tables()
    floats = {n: x.astype(float) for n, x in feeds.items() if x.dtype.kind == "f"}
    model = sd.onnx.load(gqa(feeds | floats, num_heads=4, kv_num_heads=2, do_rotary=1))

    def loss(floats):
        return sd.sum(model.apply({}, feeds | floats)[0] ** 2)

    nudge = {n: normal(*x.shape, seed=9).astype(float) * 1e-6 for n, x in floats.items()}
    after, before = (loss({n: x + s * nudge[n] for n, x in floats.items()}) for s in (1, -1))
    found = sum(float(sd.sum(dx * nudge[n])) for n, dx in sd.grad(loss)(floats).items())
    assert found == pytest.approx(float(after - before) / 2, rel=1e-5)


def test_positions_beyond_the_new_tokens_are_ignored():
    feeds = step_of(batch=1) | tables()
    wide, plain = (feeds | {"positions": np.array([row])} for row in ([5, 9, 9], [5]))
    results = [
        run(gqa(each, num_heads=4, kv_num_heads=2, do_rotary=1), each)[0] for each in (wide, plain)
    ]
    np.testing.assert_array_equal(*map(np.asarray, results))


def test_the_unused_end_of_a_buffer_may_hold_anything():
    feeds = step_of(capacity=9) | {"last": np.int32([5, 2])}
    model = gqa(feeds, num_heads=4, kv_num_heads=2)
    wanted = run(model, feeds)
    for cache in (feeds["past_k"], feeds["past_v"]):
        cache[0, :, 5:] = cache[1, :, 2:] = np.nan
    assert_close(run(model, feeds), wanted, 0, 0)
    assert np.isnan(feeds["past_k"][0, :, 5:]).all()


def decoder():
    """The lengths follow from the attention mask, as onnxruntime's model builder writes them."""
    inputs = "float[n, t, 128] x, float[n, 2, p, 16] past_k, float[n, 2, p, 16] past_v"
    return model_of(
        f"""g ({inputs}, int64[n, all] mask) => (y, k, v) {{
            sums = ReduceSum(mask, axes); less = Sub(sums, one); last = Cast<to = 6>(less)
            shape = Shape(mask); length = Gather(shape, one); total = Cast<to = 6>(length)
            y, k, v = {GQA}<num_heads = 4, kv_num_heads = 2, do_rotary = 1>(
                x, , , past_k, past_v, last, total, cos, sin)
        }}""".replace("; ", "\n"),
        axes=[1],
        one=1,
        **tables(64),
    )


@pytest.mark.parametrize("capacity", [0, 40])
def test_decoding_is_one_program_for_every_length(capacity):
    session, cache = sd.onnx.InferenceSession(model := decoder()), [normal(3, 2, capacity, 16)] * 2
    with counting() as counts:
        for total in range(5, 24):
            arrays = [normal(3, 5 if total == 5 else 1, 128, seed=total), *cache]
            arrays.append(np.ones((3, total), np.int64))
            assert_close(found := fed(session, arrays), in_onnxruntime(model, *arrays), 1e-4, 1e-5)
            cache = found[1:]
    assert counts["traces"] == 2  # The prompt and the tokens.


def test_a_fed_total_length_causes_no_new_traces():
    session = sd.onnx.InferenceSession(model := gqa(step_of(), num_heads=4, kv_num_heads=2))
    with counting() as counts:
        for feeds in (step_of(past=past) for past in range(5, 15)):
            wanted = in_onnxruntime(model, *feeds.values())
            assert_close(session.run(None, feeds), wanted, 1e-4, 1e-5)
    assert counts["traces"] <= 2  # Before and after the graph break.


@pytest.mark.parametrize("shape", [(1, 2, 1, 6), (1, 1, 1, 5), (3, 1, 1, 6), (1, 6)])
def test_a_bias_that_does_not_fit_the_scores(shape):
    feeds = step_of() | {"bias": normal(*shape)}
    with pytest.raises(sd.ShapeError, match=r"\(2, 4, 1, 6\), but attention_bias"):
        run(gqa(feeds, num_heads=4, kv_num_heads=2), feeds)


def steps_of_decoder(steps, capacity):
    feeds = {"x": normal(1, steps, 128), "mask": np.ones((1, 20 + steps), np.int64)}
    feeds |= {"past_k": normal(1, 2, capacity, 16), "past_v": normal(1, 2, capacity, 16, seed=1)}
    return sd.onnx.load(decoder()).profile(feeds).steps


@pytest.mark.parametrize("steps", [1, 3])
def test_attention_is_fused(steps):
    names = [step.name for step in steps_of_decoder(steps, 20)]
    assert [name for name in names if "matmul" in name or "attention" in name] == ["attention"]


@pytest.mark.parametrize(("steps", "capacity"), [(1, 20), (3, 20), (1, 40)])
def test_the_cache_is_written_once(steps, capacity):
    """A scatter writes only the new rows."""
    shapes = [(1, 2, length, 16) for length in (capacity, 20 + steps)]
    found = [step.name for step in steps_of_decoder(steps, capacity) if step.shape in shapes]
    assert sorted(found) == ["scatter", "scatter", "where", "where"]


ROTARY = step_of() | tables(8) | {"positions": np.array([[5], [5]])}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"past_k": normal(2, 3, 5, 16)}, sd.ShapeError, r"cache past_key has shape \(2, 3, 5, 16"),
        ({"past_v": normal(1, 2, 5, 16)}, sd.ShapeError, r"past_value .* \(2, 2, any length, 16"),
        ({"past_v": normal(2, 2, 4, 16)}, sd.ShapeError, "cache has 5 keys, but 4 values"),
        ({"positions": [[5], [8]]}, sd.BoundsError, "rotary table is 8, but must be from 0 to 7"),
        ({"positions": [[-1], [5]]}, sd.BoundsError, "rotary table is -1"),
        ({"last": [5, 6]}, sd.BoundsError, "seqlens_k.* is 6, but must be from 0 to 5"),
        ({"last": [-1, 5]}, sd.BoundsError, "seqlens_k.* is -1"),
        ({"last": [5, 6], "total": 7}, sd.BoundsError, "cache past_key is 6, but .* 0 to 5"),
        ({"last": [5]}, sd.ShapeError, "2 sequences, but seqlens_k"),
        ({"total": 0}, sd.BoundsError, "total_sequence_length is 0"),
    ],
)
def test_bad_feeds_are_explained_and_the_session_goes_on(change, error, message):
    session = sd.onnx.InferenceSession(gqa(ROTARY, num_heads=4, kv_num_heads=2, do_rotary=1))
    wanted = session.run(None, ROTARY)
    with pytest.raises(error, match=message):
        session.run(None, ROTARY | {n: np.array(x, ROTARY[n].dtype) for n, x in change.items()})
    assert_close(session.run(None, ROTARY), wanted, 0, 0)


@pytest.mark.parametrize(("steps", "past"), [(1, 8), (9, 0)])
def test_a_sequence_that_outgrows_the_rotary_table(steps, past):
    feeds = step_of(steps=steps, past=past) | tables(8)
    with pytest.raises(sd.BoundsError, match="rotary table is 8, but must be from 0 to 7"):
        run(gqa(feeds, num_heads=4, kv_num_heads=2, do_rotary=1), feeds)


@pytest.mark.parametrize(
    "name", ["k_scale", "q_norm_weight", "query_seqlens", "qk_output", "sliding_window_cache"]
)
def test_what_group_query_attention_lacks_is_named(name):
    feeds, options = step_of(), {name: 1}
    if name in GQA_INPUTS:
        feeds, options = feeds | {name: normal(2)}, {}
    with pytest.raises(sd.ModelError, match=name):
        run(gqa(feeds, num_heads=4, kv_num_heads=2, **options), feeds)


def random_mha(rng):
    def maybe():
        return rng.random() < 0.5

    batch, heads, steps, past = map(int, rng.integers(1, 5, 4))
    keys, depth = steps if maybe() else int(rng.integers(1, 7)), 8 if maybe() else 4
    feeds = {"q": normal(batch, steps, heads * 8)}
    if is_cached := rng.random() < 0.25:
        feeds |= {"k": normal(batch, heads, keys, 8), "v": normal(batch, heads, keys, 8, seed=1)}
    else:
        feeds["k"] = normal(batch, keys, heads * 8, seed=1)
        feeds["v"] = normal(batch, keys, heads * depth, seed=2)
    may_be_causal = keys <= steps or steps == 1
    if maybe():
        feeds["bias"] = normal(heads * (24 if is_cached else 16 + depth))
    if not is_cached and depth == 8 and maybe():
        feeds["past_k"], feeds["past_v"] = (normal(batch, heads, past, 8, seed=n) for n in (3, 4))
        keys += past
    if shape := [None, (batch,), (3 * batch + 2,), (batch, keys), (batch, steps, keys)][
        rng.integers(5)
    ]:
        mask = rng.integers(1, keys + 1, shape) if len(shape) == 1 else rng.integers(0, 2, shape)
        mask[..., 0] = np.maximum(mask[..., 0], 1)
        feeds["mask"] = mask.astype(np.int32)
    if maybe():
        feeds["score_bias"] = normal(batch if maybe() else 1, heads if maybe() else 1, steps, keys)
    choices = {"unidirectional": int(may_be_causal), "scale": 0.4, "mask_filter_value": -3.0}
    options = {name: value for name, value in choices.items() if maybe()}
    return feeds, options | {"num_heads": heads, "outputs": 1 if is_cached else 3}


@pytest.mark.parametrize("seed", draws(24))
def test_multi_head_attention(seed):
    feeds, options = random_mha(np.random.default_rng(seed))
    model = mha(feeds, **options)
    assert_close(run(model, feeds), in_onnxruntime(model, *feeds.values()), 1e-4, 1e-5)


def test_packed_layouts_give_what_separate_ones_do():
    """onnxruntime has them only on GPUs."""
    packed, bias = normal(2, 5, 3, 3, 4), {"bias": normal(36)}
    apart = {name: packed[:, :, :, n].reshape(2, 5, 12) for n, name in enumerate("qkv")} | bias
    wanted = in_onnxruntime(mha(apart, num_heads=3), *apart.values())
    for feeds in ({"q": packed} | bias, {"q": apart["q"], "k": packed[:, :, :, 1:]} | bias):
        assert_close(run(mha(feeds, num_heads=3), feeds), wanted, 1e-4, 1e-5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"past_k": normal(2, 2, 5, 8)}, sd.ShapeError, "cache past_key has shape"),
        ({"mask": np.int32([6, 7])}, sd.BoundsError, "length is 7, but must be from 0 to 6"),
        ({"mask": np.ones((2, 5), np.int32)}, sd.ShapeError, "6 keys, but a mask"),
        ({"k": normal(1, 1, 32)}, sd.ShapeError, "do not fit together"),
        ({"v": normal(2, 2, 1, 16)}, sd.ShapeError, "no layout of query, key and value"),
        (
            {"q": normal(2, 2, 32), "k": normal(2, 3, 32), "v": normal(2, 3, 32)},
            sd.ShapeError,
            "unidirectional is not defined for 3 keys and 2 queries",
        ),
        ({"past_sequence_length": np.int32([5])}, sd.ModelError, "past_sequence_length"),
    ],
)
def test_multi_head_attention_explains_bad_feeds(change, error, message):
    feeds = {n: x for n, x in step_of(heads=2).items() if n not in ("last", "total")} | change
    with pytest.raises(error, match=message):
        run(mha(feeds, num_heads=2, unidirectional=1), feeds)
