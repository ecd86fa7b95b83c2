"""Each operator with symbolic extents."""

import warnings

import numpy as np
import pytest

import strida as sd
from tests.support.dynamic import check_call, check_stream, guarded_memory, scattered_feeds
from tests.support.dynamic_cases import CASES, feeds_for, names_in
from tests.support.effort import draws
from tests.support.onnx_cases import assert_close
from tests.support.onnx_models import fed, in_onnxruntime, normal, single

# onnxruntime rounds the positions, so it settles ties otherwise. And it takes no short mask.
UNLIKE_ONNXRUNTIME = {"Upsample by a ratio of extents", "Attention with a short mask"}


@pytest.mark.parametrize("name", CASES)
def test_one_trace_serves_a_stream(name):
    case, rng = CASES[name], np.random.default_rng(0)
    model = case.model()
    extents = [{"n": 6, "h": 17, "w": 19, "t": 21, "p": 10}]
    extents += [{"n": 7, "h": 22, "w": 20, "t": 28, "p": 13}]
    extents += [{"n": 10, "h": 23, "w": 21, "t": 26, "p": 11}]
    stream = [feeds_for(model, each, rng) for each in extents]
    with guarded_memory():
        check_stream(model, stream, case.traces)
    if name not in UNLIKE_ONNXRUNTIME:
        results = fed(sd.onnx.InferenceSession(model), stream[-1])
        assert_close(results, in_onnxruntime(model, *stream[-1]), 1e-3, 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_small_extents_and_any_strides(name):
    """Most of these fail a guard of the last trace, and some break the operator's shape rule."""
    model = CASES[name].model()
    session = sd.onnx.InferenceSession(model)
    for seed in draws(4):
        rng = np.random.default_rng([seed, *name.encode()])
        extents = {n: int(rng.choice([0, 1, 2, 2, 3, 4, 5, 5, 8, 9])) for n in names_in(model)}
        arrays = feeds_for(model, extents, rng)
        with guarded_memory():
            check_call(session, model, scattered_feeds(rng, arrays) if seed % 2 else arrays)


@pytest.mark.parametrize("align_corners", [0, 1])
@pytest.mark.parametrize("size", [[1, 3, 4, 5], [1, 1, 2, 3, 4], [2, 1, 1, 3]])
def test_an_affine_grid_with_extents_of_one(size, align_corners):
    import torch

    node, rank = f"AffineGrid<align_corners = {align_corners}>(x, size)", len(size) - 2
    session = sd.onnx.InferenceSession(single(node, 20, "float[] x", size=size))
    theta = normal(size[0], rank, rank + 1)
    with warnings.catch_warnings(action="ignore"):
        expected = torch.nn.functional.affine_grid(torch.tensor(theta), size, bool(align_corners))
    assert_close(fed(session, [theta]), [expected.numpy()], 1e-5, 1e-6)


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_padding_by_amounts_that_each_run_gives(mode):
    """They may be negative, or longer than the axis."""
    session = sd.onnx.InferenceSession(
        single(f'Pad<mode = "{mode}">(x, pads)', 19, "float[n] x, int64[2] pads")
    )
    for size, pads in [(5, (2, 3)), (3, (7, 9)), (6, (-2, 3)), (7, (4, -3)), (1, (2, 2))]:
        x, (before, after) = np.arange(1, size + 1, dtype="f4"), pads
        kept = x[max(-before, 0) : size + min(after, 0)]
        expected = np.pad(kept, (max(before, 0), max(after, 0)), mode)
        assert fed(session, [x, np.array(pads)])[0].tolist() == expected.tolist()
    with pytest.raises(sd.ShapeError, match="cannot be padded by -2 and -2"):
        fed(session, [np.ones(3, "f4"), np.array([-2, -2])])
