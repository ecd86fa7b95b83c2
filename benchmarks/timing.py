"""One way of timing for every contender, made for a noisy machine.

Contenders take turns over several rounds, so that a slow spell falls on all of them. Noise only
ever adds time, so a contender's figure is the median of its best round.
"""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Call = Callable[[], Any]

ROUNDS = 5
WARM_UP_SECONDS = 0.005
TURN_SECONDS = 0.02
MIN_SAMPLES = 3

# Short calls are timed in bunches of this length, so that reading the clock adds nothing.
SAMPLE_SECONDS = 0.0002

# A call this long warms itself up and averages out the noise, so it is a whole turn.
LONG_CALL_SECONDS = 0.05

# A contender whose calls take seconds sits out the later rounds.
MIN_ROUNDS = 2
CONTENDER_SECONDS = 1.5

# Longer than a scheduler tick, which is when other threads' processor time is counted.
NAP_SECONDS = 0.011
MAX_NAPS = 30


def best_times(calls: dict[str, Call]) -> dict[str, float]:
    """Seconds per call, for each contender."""
    for call in calls.values():
        call()  # compilation is not part of a warm call
    turns: dict[str, list[float]] = {name: [] for name in calls}
    with collector_paused():
        for _ in range(ROUNDS):
            for name, call in calls.items():
                if len(turns[name]) < MIN_ROUNDS or sum(turns[name]) < CONTENDER_SECONDS:
                    turns[name].append(take_turn(call))
    return {name: min(seconds) for name, seconds in turns.items()}


def fastest(forms: list[Call]) -> Call:
    """Of several ways to ask one library for the same result, the one that it runs best."""
    if len(forms) == 1:
        return forms[0]
    for form in forms:
        form()
    return min(forms * MIN_ROUNDS, key=take_turn)


def take_turn(call: Call) -> float:
    wait_until_idle()
    estimate = warm_up(call)
    if estimate >= LONG_CALL_SECONDS:
        return estimate
    bunch = max(1, round(SAMPLE_SECONDS / estimate))
    samples: list[float] = []
    deadline = time.perf_counter() + TURN_SECONDS
    while len(samples) < MIN_SAMPLES or time.perf_counter() < deadline:
        samples.append(total_time(call, bunch) / bunch)
    return statistics.median(samples)


def warm_up(call: Call) -> float:
    """Wake the workers and fill the caches. Returns a rough time for one call."""
    deadline = time.perf_counter() + WARM_UP_SECONDS
    while True:
        seconds = total_time(call, 1)
        if time.perf_counter() >= deadline:
            return seconds


def total_time(call: Call, count: int) -> float:
    start = time.perf_counter()
    for _ in range(count):
        call()
    return time.perf_counter() - start


def wait_until_idle() -> None:
    """Each library's workers spin for a while after a call, taking a core from the next one."""
    for _ in range(MAX_NAPS):
        before = time.process_time()
        time.sleep(NAP_SECONDS)
        if time.process_time() - before < NAP_SECONDS / 2:
            return


@contextmanager
def collector_paused() -> Iterator[None]:
    """With PyTorch imported, one full collection takes longer than a turn."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
