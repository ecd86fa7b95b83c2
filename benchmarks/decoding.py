"""Generating text and transcribing speech beside ONNX Runtime, through `session.run`."""

import math
from collections.abc import Callable
from functools import cache, partial
from tempfile import TemporaryDirectory

import numpy as np
import onnx

import strida as sd
from benchmarks import feeds, generation, models, peers, probes, speech
from benchmarks.checks import check_close, check_tokens
from benchmarks.feeds import Feeds
from benchmarks.options import Options
from benchmarks.report import Report, milliseconds, with_threads
from benchmarks.streaming import streamer
from benchmarks.streams import ENGINES
from benchmarks.timing import Call, best_times

CONTEXTS = (50, 1000)
PROMPT_TOKENS, GENERATED_TOKENS = 256, 100
RELATIVE_ERROR = 1e-4

TOKEN_NOTE = (
    'One float32 step, repeated. "stream" only reads as many bytes as the weights (the tied ones '
    "once) and the cache have, and writes as many as the cache has, on the same threads. The "
    "speed-up is ORT's time over strida's. The logits are checked against ORT's."
)
REQUEST_NOTE = (
    "Float32. The prompt is one run, which gives logits for every position; they are checked "
    "against ORT's. Whisper is timed from the features of espeak-ng's speech to its last greedy "
    "token, and its tokens must equal ORT's. The speed-up is ORT's time over strida's."
)
MEMORY_NOTE = (
    f"The resident peak of a process that loads the model and generates {GENERATED_TOKENS} greedy "
    "tokens, which must equal ORT's. strida starts with an empty disk cache, and then with the "
    "one that this left."
)


def run(options: Options, report: Report) -> None:
    if "onnxruntime" not in options.peers:
        print("\nSkipped decoding: it needs the peer onnxruntime.")
        return
    peers.load("onnxruntime")
    for threads in options.threads:
        report_times(options, threads, report)
    if probes.STATUS.exists() and options.selects(name := "SmolLM2-135M, memory"):
        threads = max(options.threads)
        table = report.table(with_threads("Decoding memory", threads), MEMORY_NOTE)
        table.add(name, measure_memory(threads))


def report_times(options: Options, threads: int, report: Report) -> None:
    # Opened when a case first asks, since `--only` may leave them all out.
    smollm2 = cache(lambda engine: models.session(engine, models.smollm2(), threads))
    ratios = {"speed-up": min, "over stream": max}
    table = report.table(with_threads("Decoding a token", threads), TOKEN_NOTE, ratios)
    for context in CONTEXTS:
        if options.selects(name := f"SmolLM2-135M, token at context {context:,}"):
            table.add(name, race_token(name, smollm2, context, threads))
    table.print_summary()
    table = report.table(with_threads("Decoding requests", threads), REQUEST_NOTE, ratios)
    if options.selects(name := f"SmolLM2-135M, prompt of {PROMPT_TOKENS}"):
        request = feeds.smollm2_step(past=0, tokens=PROMPT_TOKENS)
        table.add(name, race(checked_steps(name, smollm2, request)))
    if options.selects(name := "whisper-tiny, transcription"):
        table.add(name, race_whisper(name, threads))
    table.print_summary()


def race(calls: dict[str, Call]) -> dict[str, float]:
    seconds = best_times(calls)
    return milliseconds(seconds) | {"speed-up": seconds["ORT"] / seconds["strida"]}


def checked_steps(name: str, session: Callable, request: Feeds) -> dict[str, Call]:
    calls = {title: partial(session(each).run, None, request) for title, each in ENGINES.items()}
    expected = calls["ORT"]()[0]
    check_close(name, calls["strida"]()[0], expected, RELATIVE_ERROR * np.abs(expected).max())
    return calls


def race_token(name: str, session: Callable, context: int, threads: int) -> dict[str, float]:
    request = feeds.smollm2_step(context)
    cache_bytes = sum(x.nbytes for key, x in request.items() if key.startswith("past_key_values"))
    sd.set_num_threads(threads)
    # Untouched pages of zeros would all be one page, which stays in the processor's cache.
    source = np.ones(weight_bytes(models.smollm2()) + cache_bytes, np.uint8)
    stream = streamer(source.view(np.uint32), cache_bytes)
    figures = race(checked_steps(name, session, request) | {"stream": stream})
    return figures | {"over stream": figures["strida ms"] / figures["stream ms"]}


@cache
def weight_bytes(path: str) -> int:
    """The export holds the tied embedding once, and transposes it with a node."""
    return sum(
        math.prod(each.dims) * onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize
        for each in onnx.load(path).graph.initializer
    )


def race_whisper(name: str, threads: int) -> dict[str, float]:
    features = speech.features(speech.spoken(speech.SENTENCES))
    calls = {
        title: partial(generation.transcript, models.whisper_sessions(engine, threads), features)
        for title, engine in ENGINES.items()
    }
    check_tokens(name, calls["strida"](), calls["ORT"]())
    return race(calls)


def measure_memory(threads: int) -> dict[str, float]:
    arguments = [models.smollm2(), threads, GENERATED_TOKENS, *feeds.story_prompt()]
    with TemporaryDirectory() as folder:
        theirs, cold, warm = (
            probes.run("generate", [ENGINES[title], *arguments], {"STRIDA_CACHE_DIR": folder})
            for title in ("ORT", "strida", "strida")
        )
    for ours in (cold, warm):
        check_tokens("SmolLM2-135M", ours["tokens"], theirs["tokens"])
    return {
        "ORT MiB": theirs["peak"] / 2**20,
        "empty cache MiB": cold["peak"] / 2**20,
        "warm cache MiB": warm["peak"] / 2**20,
        "warm over ORT": warm["peak"] / theirs["peak"],
    }
