"""Stream an answer from SmolLM2-135M-Instruct, through onnxruntime's interface.

Usage: python examples/generate_text.py ["PROMPT"] [--tokens N] [--model EXPORT.onnx]

The first run downloads the weights (270 MB) and writes out/smollm2.onnx (540 MB). The network is
spelled out below with strida's operators, so that no PyTorch is needed to export it.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import strida as sd
import strida.onnx as ort

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT_TEMPLATE = (
    "<|im_start|>system\n"
    "You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>\n"
    "<|im_start|>user\n{}<|im_end|>\n"
    "<|im_start|>assistant\n"
)
LAYERS, WIDTH, CACHE_HEADS, HEAD_SIZE, MAX_CONTEXT = 30, 576, 3, 64, 8192
ROTARY_BASE, EPSILON = 100_000, 1e-5


def generate(session: ort.InferenceSession, prompt: list[int]) -> Iterator[int]:
    """Greedy decoding. After the prompt, each run gets one token and the last run's cache."""
    inputs = [x.name for x in session.get_inputs()]
    past = [name for name in inputs if name.startswith("past_key_values")]
    outputs = ["logits", *(name.replace("past_key_values", "present") for name in past)]
    cache = [np.zeros((1, CACHE_HEADS, 0, HEAD_SIZE), np.float32)] * len(past)
    tokens, length = prompt, len(prompt)
    while length <= MAX_CONTEXT:
        feeds = dict(zip(past, cache, strict=True)) | {
            "input_ids": np.array([tokens], np.int64),
            "position_ids": np.arange(length - len(tokens), length)[None],
            "attention_mask": np.ones((1, length), np.int64),
        }
        logits, *cache = session.run(outputs, {name: feeds[name] for name in inputs})
        tokens, length = [int(logits[0, -1].argmax())], length + 1
        yield tokens[0]


class Llama:
    """The network for one sequence, under the input and output names of the usual exports."""

    def __init__(self, weights: dict[str, np.ndarray]) -> None:
        self.weights = {k.removeprefix("model."): w.astype(np.float32) for k, w in weights.items()}
        self.graph = sd.Graph()
        tokens = self.graph.input("input_ids", (1, "tokens"), sd.int64)[0]
        self.positions = self.graph.input("position_ids", (1, "tokens"), sd.int64)[0, :, None]
        frequencies = ROTARY_BASE ** -np.tile(np.arange(0, 1, 2 / HEAD_SIZE, np.float32), 2)
        angles = sd.astype(self.positions, sd.float32) * frequencies
        self.cos, self.sin = sd.cos(angles), sd.sin(angles)
        embeddings = self.weights["embed_tokens.weight"]
        x = sd.take(embeddings, tokens, axis=0)
        for n in range(LAYERS):
            x = x + self.attention(self.norm(x, f"layers.{n}.input_layernorm"), n)
            x = x + self.feed_forward(self.norm(x, f"layers.{n}.post_attention_layernorm"), n)
        # Transposing the embeddings instead would put a second copy of them in the file.
        self.graph.output("logits", (embeddings @ self.norm(x[-1:], "norm").mT).mT[None])

    def linear(self, x: sd.Tensor, layer: int, name: str) -> sd.Tensor:
        return sd.nn.linear(x, self.weights[f"layers.{layer}.{name}_proj.weight"])

    def norm(self, x: sd.Tensor, name: str) -> sd.Tensor:
        return sd.nn.rms_norm(x, self.weights[f"{name}.weight"], eps=EPSILON)

    def rotate(self, x: sd.Tensor) -> sd.Tensor:
        half = HEAD_SIZE // 2
        return x * self.cos + sd.concat([-x[..., half:], x[..., :half]], axis=-1) * self.sin

    def cached(self, new: sd.Tensor, name: str) -> sd.Tensor:
        past = self.graph.input(f"past_key_values.{name}", (1, CACHE_HEADS, "past", HEAD_SIZE))
        self.graph.output(f"present.{name}", present := sd.concat([past, new[None]], axis=2))
        return present[0]

    def attention(self, x: sd.Tensor, layer: int) -> sd.Tensor:
        def heads(name: str) -> sd.Tensor:
            y = self.linear(x, layer, f"self_attn.{name}")
            return sd.permute_dims(y.reshape(-1, y.shape[1] // HEAD_SIZE, HEAD_SIZE), (1, 0, 2))

        keys = self.cached(self.rotate(heads("k")), f"{layer}.key")
        values = self.cached(heads("v"), f"{layer}.value")
        is_past = sd.arange(keys.shape[1]) <= self.positions
        mixed = sd.nn.attention(self.rotate(heads("q")), keys, values, is_past)
        mixed = sd.permute_dims(mixed, (1, 0, 2))
        return self.linear(mixed.reshape(-1, WIDTH), layer, "self_attn.o")

    def feed_forward(self, x: sd.Tensor, layer: int) -> sd.Tensor:
        gate, up = (self.linear(x, layer, f"mlp.{name}") for name in ("gate", "up"))
        return self.linear(sd.nn.silu(gate) * up, layer, "mlp.down")


def exported(path: Path) -> Path:
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        network = Llama(load_file(hf_hub_download(REPOSITORY, "model.safetensors")))
        path.parent.mkdir(exist_ok=True)
        # An interrupted run must not leave half a file for the next one to find.
        onnx.save(network.graph.to_onnx(), unfinished := path.with_suffix(".part"))
        unfinished.replace(path)
    return path


def stream_answer(session: ort.InferenceSession, prompt: list[int], tokenizer, limit: int) -> None:
    # The first runs compile, which is no part of the rate.
    list(itertools.islice(generate(session, prompt), 3))
    end, text, times = tokenizer.token_to_id("<|im_end|>"), tokenizer.decode_stream(), []
    for token in itertools.islice(generate(session, prompt), limit):
        times.append(time.perf_counter())
        if token == end:
            break
        print(text.step(token) or "", end="", flush=True)
    print()
    if len(times) > 1:
        rate = (len(times) - 1) / (times[-1] - times[0])
        print(f"\n{len(times)} tokens, {rate:.1f} tokens per second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=200, help="the longest answer (default: 200)")
    parser.add_argument("--model", type=Path, help="another export of this model, with its cache")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens needs a positive number")
    if arguments.model and not arguments.model.is_file():
        parser.error(f"there is no file {arguments.model}")
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json")).compile()
    prompt = list(tokenizer.encode(CHAT_TEMPLATE.format(arguments.prompt)).ids)
    if len(prompt) > MAX_CONTEXT:
        parser.error(f"the prompt has {len(prompt)} tokens, and the model takes {MAX_CONTEXT}")
    session = ort.InferenceSession(arguments.model or exported(Path("out/smollm2.onnx")))
    stream_answer(session, prompt, tokenizer, arguments.tokens)


if __name__ == "__main__":
    main()
