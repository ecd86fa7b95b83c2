import itertools

import numpy as np
import pytest
from onnx import helper

from benchmarks import feeds, streams, texts
from benchmarks.checks import Mismatch
from benchmarks.peers.onnx_model import serialise


@pytest.fixture(autouse=True)
def no_naps(monkeypatch):
    monkeypatch.setattr(streams, "wait_until_idle", lambda: None)


def test_sentences_are_seeded_and_never_repeat():
    first, second = (list(itertools.islice(texts.sentences(3), 300)) for _ in range(2))
    assert first == second
    assert len(set(first)) == len(first)


def test_lines_have_many_widths():
    widths = {line["x"].shape[-1] for line in itertools.islice(feeds.lines_of_text(), 20)}
    assert len(widths) > 15
    assert widths <= set(feeds.LINE_WIDTHS)


def test_phonemes_are_padded_between_a_start_and_an_end():
    table = {"_": [0], "^": [1], "$": [2], "a": [7], "b": [8]}
    assert feeds.phoneme_ids("ab", table) == [1, 0, 7, 0, 8, 0, 2]


def test_each_engine_gets_each_request_once_and_in_order():
    got = {"one": [], "other": []}
    seconds = streams.latencies({name: got[name].append for name in got}, list(range(23)))
    assert got["one"] == got["other"] == list(range(23))
    assert [len(each) for each in seconds.values()] == [23, 23]


def test_a_stream_counts_only_if_the_engines_agree():
    def stream(operator):
        model = serialise([helper.make_node(operator, ["x"], ["y"])], ("n",), ("n",))
        requests = ({"x": np.ones(n, np.float32)} for n in itertools.count(1))
        return streams.Stream(operator, lambda: model, lambda: requests, warm_up=1, timed=3)

    assert {"speed-up", "p99 ratio"} <= streams.race(stream("Relu"), 1).keys()
    with pytest.raises(Mismatch):
        streams.race(stream("RandomNormalLike"), 1)
