"""Streams of real requests beside ONNX Runtime. Most of them change shape on every call."""

import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from benchmarks import feeds, models, peers
from benchmarks.checks import check_close
from benchmarks.feeds import Feeds
from benchmarks.options import Options
from benchmarks.report import Report, with_threads
from benchmarks.timing import collector_paused, wait_until_idle

Caller = Callable[[Feeds], np.ndarray]

ENGINES = {"strida": "strida.onnx", "ORT": "onnxruntime"}
BLOCKS = 10
CHECKED = 10
RELATIVE_ERROR = 2e-3
NOTE = (
    "Each request is timed once, after a warm-up on other requests of its kind, with the disk "
    f"cache as earlier runs left it. The engines take turns over {BLOCKS} blocks. The speed-up is "
    "ORT's total over strida's, and \"p99 ratio\" strida's 99th percentile over ORT's. Results are "
    "checked against ORT's, piper's with its noise off."
)


def stateless(session: Any) -> Caller:
    return lambda request: session.run(None, request)[0]


def carrying_state(session: Any) -> Caller:
    state = np.zeros((2, 1, 128), np.float32)

    def call(request: Feeds) -> np.ndarray:
        nonlocal state
        probability, state = session.run(None, request | {"state": state})
        return probability

    return call


class Stream(NamedTuple):
    """`repeatable` rewrites a request so that its result does not depend on random draws."""

    name: str
    model: Callable[[], bytes | str]
    requests: Callable[[], Iterator[Feeds]]
    warm_up: int
    timed: int
    caller: Callable[[Any], Caller] = stateless
    repeatable: Callable[[Feeds], Feeds] = dict


STREAMS = (
    Stream("MiniLM, 5 to 80 tokens", models.minilm, feeds.tokenised_sentences, 50, 400),
    Stream("OCR recogniser, lines", lambda: models.rapidocr("rec"), feeds.lines_of_text, 40, 200),
    Stream(
        "piper, sentences",
        models.piper,
        feeds.spoken_sentences,
        warm_up=20,
        timed=50,
        repeatable=feeds.without_noise,
    ),
    Stream("silero-vad, chunks", models.silero_vad, feeds.speech_chunks, 100, 2000, carrying_state),
)


def run(options: Options, report: Report) -> None:
    if "onnxruntime" not in options.peers:
        print("\nSkipped the streams: they need the peer onnxruntime.")
        return
    peers.load("onnxruntime")
    for threads in options.threads:
        ratios = {"speed-up": min, "p99 ratio": max}
        table = report.table(with_threads("Streams", threads), NOTE, ratios)
        for stream in STREAMS:
            if options.selects(stream.name):
                table.add(stream.name, race(stream, threads))
        table.print_summary()


def race(stream: Stream, threads: int) -> dict[str, float]:
    model, requests = stream.model(), stream.requests()
    warm_up, timed = (list(itertools.islice(requests, n)) for n in (stream.warm_up, stream.timed))
    callers = {
        title: stream.caller(models.session(engine, model, threads))
        for title, engine in ENGINES.items()
    }
    for call, request in itertools.product(callers.values(), warm_up):
        call(request)
    seconds = latencies(callers, timed)
    # Checking comes last, so that no timed request has been seen before.
    for request in map(stream.repeatable, timed[:CHECKED]):
        check(stream.name, callers["strida"](request), callers["ORT"](request))
    return compare(seconds["strida"], seconds["ORT"])


def latencies(callers: dict[str, Caller], requests: list[Feeds]) -> dict[str, list[float]]:
    """The seconds that each engine takes for each request."""
    seconds: dict[str, list[float]] = {title: [] for title in callers}
    size = -(-len(requests) // BLOCKS)
    with collector_paused():
        for first in range(0, len(requests), size):
            for title, call in callers.items():
                wait_until_idle()
                for request in requests[first : first + size]:
                    start = time.perf_counter()
                    call(request)
                    seconds[title].append(time.perf_counter() - start)
    return seconds


def check(name: str, result: np.ndarray, expected: np.ndarray) -> None:
    # A probability near zero has few correct digits, so the scale is at least 1.
    check_close(name, result, expected, RELATIVE_ERROR * max(1, np.abs(expected).max()))


def compare(ours: list[float], theirs: list[float]) -> dict[str, float]:
    our_tail, their_tail = (float(np.percentile(each, 99)) for each in (ours, theirs))
    return {
        "strida s": sum(ours),
        "ORT s": sum(theirs),
        "speed-up": sum(theirs) / sum(ours),
        "strida p99 ms": our_tail * 1e3,
        "ORT p99 ms": their_tail * 1e3,
        "p99 ratio": our_tail / their_tail,
    }
