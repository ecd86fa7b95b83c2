"""Time each of many shapes that a warm session has not seen, and then the same shape again."""

import json
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from benchmarks import feeds, models
from benchmarks.checks import check_close
from benchmarks.feeds import Feeds
from benchmarks.timing import collector_paused, total_time, wait_until_idle

REPEATS = 3
RELATIVE_ERROR = 2e-3


class Kind(NamedTuple):
    """Every other one of `sizes` is for the warm-up, and those between are timed."""

    model: Callable[[], bytes | str]
    request: Callable[[Any], Feeds]
    sizes: Sequence


def _page(size: tuple[int, int]) -> Feeds:
    return {"x": models.pages(*size)[0]}


PAGES = [(width, height) for width in range(160, 737, 96) for height in range(96, 481, 96)]
LINES = [(width, feeds.LINE_HEIGHT) for width in feeds.LINE_WIDTHS[::17]]
KINDS = {
    "MiniLM": Kind(models.minilm, feeds.minilm_tokens, feeds.TOKENS),
    "OCR detector": Kind(partial(models.rapidocr, "det"), _page, PAGES),
    "OCR recogniser": Kind(partial(models.rapidocr, "rec"), _page, LINES),
    "SmolLM2-135M, a token": Kind(models.smollm2, feeds.smollm2_step, range(16, 65)),
    "whisper-tiny, a token": Kind(models.whisper_decoder, feeds.whisper_step, range(4, 53)),
}


def measure(session: Any, kind: Kind) -> tuple[list[float], list[float]]:
    """For each timed shape, the seconds of its first call, and the median of its next ones."""
    for size in kind.sizes[::2]:
        session.run(None, kind.request(size))
    new, repeated, seen = [], [], kind.request(kind.sizes[0])
    with collector_paused():
        for size in kind.sizes[1::2]:
            call = partial(session.run, None, kind.request(size))
            session.run(None, seen)  # Wakes the workers, as each repeat does for the next.
            new.append(total_time(call, 1))
            repeated.append(statistics.median(total_time(call, 1) for _ in range(REPEATS)))
    return new, repeated


def main(name: str, threads: str) -> None:
    kind = KINDS[name]
    ours = models.session("strida.onnx", kind.model(), int(threads))
    new, repeated = measure(ours, kind)
    theirs = models.session("onnxruntime", kind.model(), int(threads))
    wait_until_idle()
    peer, _ = measure(theirs, kind)
    request = kind.request(kind.sizes[1])
    result, expected = (session.run(None, request)[0] for session in (ours, theirs))
    check_close(name, result, expected, RELATIVE_ERROR * max(1, abs(expected).max()))
    ratios = [first / later for first, later in zip(new, repeated, strict=True)]
    figures = {
        "new ms": statistics.mean(new) * 1e3,
        "repeated ms": statistics.mean(repeated) * 1e3,
        "ORT new ms": statistics.mean(peer) * 1e3,
        "ratio": sum(new) / sum(repeated),
        "median ratio": statistics.median(ratios),
        "worst ratio": max(ratios),
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
