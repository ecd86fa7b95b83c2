"""Greedy decoding with a key-value cache, for the sessions of any engine. The tests use it too.

It imports only NumPy, so that it adds nothing to the memory of the process that is measured.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]

# Start of transcript, English, transcribe, no timestamps.
WHISPER_PROMPT = [50258, 50259, 50359, 50363]
WHISPER_END, WHISPER_MAX_TOKENS = 50257, 448


def greedy(
    first: Any, rest: Any, prompt: list[int], state: Arrays, extras: Callable[[int, int], Arrays]
) -> Iterator[int]:
    """The session `first` reads the prompt, and `rest` each later token.

    `state` is fed until a result replaces it. `extras` gives the other feeds for the tokens
    between two positions. A session gets only the feeds that it declares.
    """
    run, run_rest = by_name(first), by_name(rest)
    tokens, start = prompt, 0
    while True:
        stop = start + len(tokens)
        state = state | run(state | extras(start, stop) | {"input_ids": np.int64([tokens])})
        run, tokens, start = run_rest, [int(state.pop("logits")[0, -1].argmax())], stop
        yield tokens[0]


def by_name(session: Any) -> Callable[[Arrays], Arrays]:
    """A run whose results are named after the inputs that they are fed back to."""
    inputs = [x.name for x in session.get_inputs()]
    outputs = [y.name.replace("present", "past_key_values") for y in session.get_outputs()]

    def run(feeds: Arrays) -> Arrays:
        results = session.run(None, {name: feeds[name] for name in inputs})
        return dict(zip(outputs, results, strict=True))

    return run


def continuation(session: Any, prompt: list[int], count: int) -> list[int]:
    """SmolLM2's next tokens. An end mark does not stop it, so the work is always the same."""

    def positions(start: int, stop: int) -> Arrays:
        mask = np.ones((1, stop), np.int64)
        return {"position_ids": np.arange(start, stop)[None], "attention_mask": mask}

    empty = np.zeros((1, 3, 0, 64), np.float32)
    cache = {x.name: empty for x in session.get_inputs() if x.name.startswith("past_key_values")}
    return list(itertools.islice(greedy(session, session, prompt, cache, positions), count))


def transcript(sessions: list[Any], features: np.ndarray) -> list[int]:
    """Whisper's tokens. The sessions are its encoder, and its decoder without and with a cache."""
    encoder, first, rest = sessions
    state = {"encoder_hidden_states": encoder.run(None, {"input_features": features})[0]}
    tokens = greedy(first, rest, WHISPER_PROMPT, state, lambda start, stop: {})
    bounded = itertools.islice(tokens, WHISPER_MAX_TOKENS - len(WHISPER_PROMPT))
    return list(itertools.takewhile(lambda token: token != WHISPER_END, bounded))
