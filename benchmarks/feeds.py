"""What callers send to the models whose inputs change shape from call to call."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer

from benchmarks import models, texts

Feeds = dict[str, np.ndarray]

MINILM_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
TOKENS = range(5, 81)
LINE_HEIGHT, LINE_WIDTHS = 48, range(100, 901)
VAD_RATE, VAD_CHUNK, VAD_CONTEXT = 16_000, 512, 64


def tokenised_sentences() -> Iterator[Feeds]:
    tokenizer = Tokenizer.from_file(hf_hub_download(models.MINILM, "tokenizer.json"))
    tokenizer.padding = None
    encode = tokenizer.compile().encode
    for sentence in texts.sentences(max_clauses=8):
        ids = np.array([encode(sentence.text).ids], np.int64)
        if ids.size in TOKENS:
            yield dict(zip(MINILM_INPUTS, (ids, np.ones_like(ids), 0 * ids), strict=True))


def lines_of_text() -> Iterator[Feeds]:
    """Each is cropped to its text, as the detector would hand it to the recogniser."""
    font, margin = ImageFont.load_default(size=28), 8
    for sentence in texts.sentences(max_clauses=2):
        width = round(font.getlength(sentence.text)) + 2 * margin
        if width in LINE_WIDTHS:
            line = Image.new("RGB", (width, LINE_HEIGHT), "white")
            ImageDraw.Draw(line).text((margin, margin), sentence.text, "black", font)
            yield {"x": models.normalised(line)}


def voice_settings() -> dict:
    return json.loads(Path(models.piper(".onnx.json")).read_text(encoding="utf-8"))


def spoken_sentences() -> Iterator[Feeds]:
    """The durations get no noise, so that every engine has the same length of sound to make."""
    voice = voice_settings()
    scales = np.float32([voice["inference"]["noise_scale"], voice["inference"]["length_scale"], 0])
    for sentence in texts.sentences(max_clauses=3):
        ids = np.array([phoneme_ids(sentence.phonemes, voice["phoneme_id_map"])], np.int64)
        yield {"input": ids, "input_lengths": np.array([ids.size], np.int64), "scales": scales}


def phoneme_ids(phonemes: str, table: dict[str, list[int]]) -> list[int]:
    """As piper does it: a start mark, a pad after each symbol, and an end mark."""
    symbols = "_".join(f"^{phonemes}$")
    return [number for symbol in symbols for number in table[symbol]]


def without_noise(feeds: Feeds) -> Feeds:
    return feeds | {"scales": feeds["scales"] * np.float32([0, 1, 0])}


def speech_chunks() -> Iterator[Feeds]:
    """piper's speech with pauses. Each chunk begins with the end of the one before."""
    voice, rate = models.session("onnxruntime", models.piper(), 1), voice_settings()["audio"]
    pending = np.zeros(VAD_CONTEXT, np.float32)
    for sentence in spoken_sentences():
        sound = voice.run(None, without_noise(sentence))[0].ravel()
        times = np.arange(0, sound.size, rate["sample_rate"] / VAD_RATE)
        resampled = np.interp(times, np.arange(sound.size), sound)
        pending = np.concatenate([pending, resampled, np.zeros(VAD_RATE)], dtype=np.float32)
        while pending.size >= VAD_CONTEXT + VAD_CHUNK:
            chunk = pending[None, : VAD_CONTEXT + VAD_CHUNK].copy()
            yield {"input": chunk, "sr": np.array(VAD_RATE, np.int64)}
            pending = pending[VAD_CHUNK:]


def minilm_tokens(length: int) -> Feeds:
    return dict(zip(MINILM_INPUTS, models.sentences(1, length), strict=True))


def story_prompt() -> list[int]:
    """In SmolLM2's chat format. The answer runs to hundreds of tokens."""
    request = "Write a long story about a lighthouse keeper."
    chat = f"<|im_start|>user\n{request}<|im_end|>\n<|im_start|>assistant\n"
    return list(models.tokenizer("smollm2").encode(chat).ids)


def smollm2_step(past: int, tokens: int = 1) -> Feeds:
    return _key_value_cache(30, "", (1, 3, past, 64)) | {
        "input_ids": np.random.default_rng(past).integers(100, 40_000, (1, tokens)),
        "attention_mask": np.ones((1, past + tokens), np.int64),
        "position_ids": np.arange(past, past + tokens)[None],
    }


def whisper_step(past: int) -> Feeds:
    return (
        {"input_ids": np.random.default_rng(past).integers(100, 40_000, (1, 1))}
        | _key_value_cache(4, "decoder.", (1, 6, past, 64))
        | _key_value_cache(4, "encoder.", (1, 6, 1500, 64))
    )


def _key_value_cache(layers: int, part: str, shape: tuple[int, ...]) -> Feeds:
    """Random, since the time of a step does not depend on what came before."""
    rng = np.random.default_rng(0)
    return {
        f"past_key_values.{layer}.{part}{kind}": rng.random(shape, np.float32) - 0.5
        for layer, kind in itertools.product(range(layers), ("key", "value"))
    }
