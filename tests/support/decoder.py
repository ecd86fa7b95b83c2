"""A small decoder with 4-bit weights, in the operators that ONNX Runtime's exporters use."""

import numpy as np

from tests.support.onnx_models import model_of, normal

LAYERS, WORDS, WIDTH, HEADS, KEY_HEADS, HEAD, BLOCK, LONGEST = 2, 96, 64, 4, 2, 16, 32, 64
CACHES = [f"{kind}{layer}" for layer in range(LAYERS) for kind in "kv"]


class _Writer:
    def __init__(self):
        angles = np.outer(np.arange(LONGEST), 100.0 ** -np.linspace(0, 1, HEAD // 2))
        self.constants = {"table": normal(WORDS, WIDTH), "gain": np.ones(WIDTH, np.float32)}
        self.constants |= {"cos": np.float32(np.cos(angles)), "sin": np.float32(np.sin(angles))}
        self.constants |= {"one": np.int64(1), "rows": np.int64([1])}
        self.lines = []

    def add(self, call, name=None):
        self.lines.append(f"{(name := name or f'n{len(self.lines)}')} = {call}")
        return name

    def linear(self, x, outputs, name=None):
        rng, w = np.random.default_rng(len(self.lines)), f"w{len(self.lines)}"
        self.constants[w] = rng.integers(0, 256, (outputs, WIDTH // BLOCK, BLOCK // 2), np.uint8)
        self.constants[f"{w}_scales"] = rng.random(outputs * WIDTH // BLOCK, np.float32) / 20
        sizes = f"K = {WIDTH}, N = {outputs}, bits = 4, block_size = {BLOCK}"
        return self.add(f"com.microsoft.MatMulNBits<{sizes}>({x}, {w}, {w}_scales)", name)

    def norm(self, x):
        return self.add(f"SimplifiedLayerNormalization({x}, gain)")

    def layer(self, x, n):
        normed = self.norm(x)
        q, k, v = (self.linear(normed, heads * HEAD) for heads in (HEADS, KEY_HEADS, KEY_HEADS))
        options = f"num_heads = {HEADS}, kv_num_heads = {KEY_HEADS}, do_rotary = 1"
        operands = f"{q}, {k}, {v}, past_k{n}, past_v{n}, last, total, cos, sin"
        results = f"attended{n}, present_k{n}, present_v{n}"
        self.add(f"com.microsoft.GroupQueryAttention<{options}>({operands})", results)
        x = self.add(f"Add({x}, {self.linear(f'attended{n}', WIDTH)})")
        gate, up = (self.linear(self.norm(x), WIDTH) for _ in range(2))
        hidden = self.add(f"Mul({self.add(f'Sigmoid({gate})')}, {up})")
        return self.add(f"Add({x}, {self.linear(hidden, WIDTH)})")


def decoder():
    """From tokens, a mask and the caches, to logits and the longer caches."""
    writer = _Writer()
    writer.add(f"Cast<to = 6>({writer.add('Shape<start = 1>(mask)')})", "total")
    length = writer.add("ReduceSum<keepdims = 0>(mask, rows)")
    writer.add(f"Cast<to = 6>({writer.add(f'Sub({length}, one)')})", "last")
    x = writer.add("Gather(table, tokens)")
    for number in range(LAYERS):
        x = writer.layer(x, number)
    writer.linear(writer.norm(x), WORDS, "logits")
    pasts = ", ".join(f"float[1, {KEY_HEADS}, p, {HEAD}] past_{name}" for name in CACHES)
    presents = ", ".join(f"float[] present_{name}" for name in CACHES)
    head = f"g (int64[1, n] tokens, int64[1, t] mask, {pasts}) => (float[] logits, {presents})"
    return model_of(f"{head} {{ {' '.join(writer.lines)} }}", **writer.constants)
