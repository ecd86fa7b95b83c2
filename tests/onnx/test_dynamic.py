"""Streams of shapes through one session, beside the same model at fixed shapes and onnxruntime."""

import itertools

import numpy as np
import onnxruntime as ort
import pytest

import strida as sd
from strida.compiler.store import ProgramStore
from tests.support import random_models as layers
from tests.support.dynamic import check_call, counting, guarded_memory, scattered_feeds
from tests.support.dynamic_cases import feeds_for, names_in
from tests.support.effort import draws
from tests.support.onnx_cases import assert_close
from tests.support.onnx_models import fed
from tests.support.thresholds import Thresholds

LIMITS = {"n": 5, "h": 70, "w": 70, "t": 300, "p": 300}
LARGE_LIMITS = {"n": 6, "h": 260, "w": 260, "t": 700, "p": 700}


class Stream:
    """It checks each call of one session."""

    def __init__(self, model, rng, limits=LIMITS):
        self.model, self.rng, self.session = model, rng, sd.onnx.InferenceSession(model)
        self.limits = {name: limits[name] for name in names_in(model)}
        # A short part is copied into a concatenation only if its extent is fixed. The result may
        # then lie in another order, and so be summed in another.
        joins = any(node.op_type in ("Concat", "Pad") for node in model.graph.node)
        self.tolerance = 2e-5 if joins else 0
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.reference = ort.InferenceSession(model.SerializeToString(), options)

    def extents(self):
        """Different from each other, and none that stays a number."""
        while True:
            drawn = {n: int(self.rng.integers(2, min(top, 24))) for n, top in self.limits.items()}
            if len(set(drawn.values())) == len(drawn):
                return drawn

    def feeds(self, extents):
        return feeds_for(self.model, extents, self.rng)

    def check(self, extents, is_scattered=False):
        arrays = self.feeds(extents)
        arrays = scattered_feeds(self.rng, arrays) if is_scattered else arrays
        results = check_call(self.session, self.model, arrays, self.tolerance)
        if 0 not in extents.values():  # Engines differ in what they make of empty inputs.
            assert_close(results, fed(self.reference, list(map(np.array, arrays))), 1e-3, 1e-3)

    def cross_thresholds(self, most):
        """Both sides of each threshold, and of those that their own plans bring. It counts them."""
        thresholds, pending, seen = Thresholds(), [self.extents()], []
        while pending and len(seen) < most:
            if (extents := pending.pop(0)) not in seen:
                seen.append(extents)
                with thresholds.watching():
                    fed(self.session, self.feeds(extents))
                self.check(extents)
                pending += thresholds.around(extents, self.limits)
        return len(seen)


@pytest.fixture(autouse=True)
def _guarded_and_traced_afresh(monkeypatch):
    """A program from the disk cache would show neither its guards nor its traces."""
    monkeypatch.setattr(ProgramStore, "load", lambda *arguments: None)
    with guarded_memory():
        yield


def random_stream(seed):
    rng = np.random.default_rng(seed)
    return Stream(layers.random_model(rng), rng)


@pytest.mark.parametrize("seed", draws(8))
def test_random_models(seed):
    stream = random_stream(seed)
    stream.cross_thresholds(most=7)
    for name, value in itertools.product(stream.limits, (0, 1)):
        stream.check(stream.extents() | {name: value})
    for value in (1, 3):
        stream.check(dict.fromkeys(stream.limits, value))
    for _ in range(3):
        stream.check(stream.extents(), is_scattered=True)


@pytest.mark.parametrize("seed", draws(8))
def test_a_stream_takes_few_traces(seed):
    stream = random_stream(seed)
    with counting() as counts:
        for _ in range(40):
            extents = {name: value + 8 * (name != "n") for name, value in stream.extents().items()}
            fed(stream.session, stream.feeds(extents))
    assert counts["traces"] <= 3
    assert counts["lowerings"] <= 16


@pytest.mark.parametrize("seed", draws(8))
def test_inputs_that_break_the_shape_rules(seed):
    """The mask is declared with the extents of x, and one of them is wrong."""
    stream = random_stream(seed)
    for name in [name for name in stream.limits if name != "p"]:
        stream.check(extents := stream.extents())
        arrays, wrong = stream.feeds(extents), extents[name] + 1
        arrays[1] = stream.feeds(extents | {name: wrong})[1]
        with pytest.raises(sd.ShapeError) as refusal:
            fed(stream.session, scattered_feeds(stream.rng, arrays))
        assert f"{name} = {extents[name]}" in str(refusal.value)
        assert f"= {wrong}" in str(refusal.value)
        stream.check(extents)


PLANNED = [
    (layers.tokens, 64, layers.linear),
    (layers.tokens, 32, layers.attention),
    (layers.tokens, 8, layers.centre),
    (layers.images, 32, layers.conv),
    (layers.images, 16, layers.depthwise),
    (layers.images, 3, layers.pool),
]


@pytest.mark.parametrize("seed", draws(1))
@pytest.mark.parametrize(("start", "channels", "layer"), PLANNED)
def test_both_sides_of_every_threshold(start, channels, layer, seed):
    rng = np.random.default_rng(seed)
    layer(net := start(rng, channels))
    most = 400
    assert Stream(net.model(), rng, LARGE_LIMITS).cross_thresholds(most) < most
