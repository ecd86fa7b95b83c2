"""Functions to trace once and run on many shapes, each with the shapes of its arguments.

A letter in a shape is an extent that changes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import strida as sd
from strida import nn


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


class Generic(NamedTuple):
    f: Callable
    shapes: list[tuple]
    least: int = 0  # The smallest extent that it works with.
    exports: bool = True

    def arguments(self, **extents):
        shapes = [[extents.get(n, n) for n in shape] for shape in self.shapes]
        return [normal(*shape, seed=n) for n, shape in enumerate(shapes)]

    def streams(self):
        """Arguments for equal and unequal extents, the least among them."""
        pairs = [
            (5, 7),
            (6, 6),
            (self.least, 4),
            (9, self.least),
            (33, 12),
            (max(self.least, 1),) * 2,
        ]
        return [self.arguments(n=max(n, self.least), m=max(m, self.least)) for n, m in pairs]

    def graph(self):
        g = sd.Graph()
        g.output("y", self.f(*(g.input(f"x{n}", shape) for n, shape in enumerate(self.shapes))))
        return g


def feeds_of(arguments):
    return {f"x{n}": x for n, x in enumerate(arguments)}


W, TABLE, KERNEL = normal(4, 6), normal(40, 4), normal(8, 3, 3, 3)


def attention(q, k):
    scores = q @ k.mT / math.sqrt(4)
    return nn.softmax(scores, -1) @ k


def causal(x):
    n = x.shape[0]
    return sd.where(sd.arange(n)[:, None] >= sd.arange(n), x @ x.mT, 0)


def running_sum(xs):
    return sd.scan(lambda total, x: (total + x, total * x), sd.zeros(4, dtype=sd.float32), xs)[1]


def classifier(x):
    features = sd.max_pool(nn.relu(nn.conv(x, KERNEL, padding=1)), 2)
    return features.mean((2, 3))


def gradient(f):
    return sd.grad(lambda *xs: (f(*xs) ** 2).sum())


ROWS, IMAGES = [("n", 4)], [(2, 3, "n", "m")]
CASES = {
    "elementwise": Generic(lambda x, b: sd.tanh(x + b) * 2, [("n", "m"), ("m",)]),
    "outer": Generic(lambda a, b: a[:, None] * b, [("n",), ("m",)]),
    "linear": Generic(lambda x: nn.relu(x @ W), ROWS),
    "product": Generic(lambda a, b: a @ b, [("n", "m"), ("m", 5)]),
    "attention": Generic(attention, [(2, "n", 4), (2, "m", 4)], least=1),
    "causal mask": Generic(causal, ROWS),
    "triangle": Generic(lambda x: sd.tril(x, k=1), [("n", "m")]),
    "mean": Generic(lambda x: x.mean(0), [("n", "m")], least=1),
    "variance": Generic(lambda x: sd.var(x, axis=0), ROWS, least=1),
    "argmax": Generic(lambda x: sd.argmax(x, 0), ROWS, least=1),
    "layer norm": Generic(nn.layer_norm, [("n", "m")], least=1),
    "extent as a number": Generic(lambda x: x * x.shape[0] + x.shape[1] ** 0.5, [("n", "m")]),
    "ratio of extents": Generic(lambda x: x * (x.shape[0] / x.shape[1]), [("n", "m")], least=1),
    "shape as data": Generic(lambda x: sd.asarray(x.shape) * 2, [("n", "m")]),
    "flatten": Generic(lambda x: x.mT.reshape(-1), [("n", "m")]),
    "heads": Generic(lambda x: x.reshape(x.shape[0], 2, 2).sum(1), ROWS),
    "differences": Generic(lambda x: x[1:] - x[:-1], ROWS),
    "head and tail": Generic(lambda x: sd.concat([x[:3], x[-2:], x[::-2]]), ROWS),
    "last row": Generic(lambda x: x[-1] + x[x.shape[0] // 2], ROWS, least=1),
    "table of positions": Generic(lambda x: x + sd.asarray(TABLE)[: x.shape[0]], ROWS),
    "join": Generic(lambda a, b: sd.concat([a, b]), [("n", 4), ("m", 4)]),
    "filled": Generic(lambda x: sd.full(x.shape, 3.0, dtype=x.dtype) + sd.ones_like(x), ROWS),
    "flip": Generic(lambda x: sd.flip(x) + x, [("n", "m")]),
    "scan": Generic(running_sum, ROWS),
    "branch": Generic(lambda x: sd.cond(x.sum() > 0, lambda: x * 2, lambda: -x), ROWS),
    "classifier": Generic(classifier, IMAGES, least=2),
    "same padding": Generic(lambda x: nn.conv(x, KERNEL, stride=2, padding="same"), IMAGES, 1),
    "same pooling": Generic(lambda x: sd.avg_pool(x, 3, stride=2, padding="same"), IMAGES, 1),
    "ceil mode": Generic(lambda x: sd.max_pool(x, 2, padding=1, ceil_mode=True), IMAGES, 2),
    "global pooling": Generic(lambda x: sd.adaptive_avg_pool(x, 1), IMAGES, least=1),
    "bins": Generic(lambda x: sd.adaptive_max_pool(x, 3), IMAGES, least=1, exports=False),
    "gradient of a bias": Generic(gradient(lambda b, x: x + b), [(4,), ("n", 4)]),
    "gradient of weights": Generic(gradient(lambda w, x: nn.relu(x @ w)), [(4, 6), (2, "n", 4)]),
    "gradient of a mean": Generic(gradient(lambda x: x.mean(0)), ROWS, least=1),
    "gradient of slices": Generic(gradient(lambda x: x[1:] * x[:-1]), ROWS),
    "gradient of a norm": Generic(gradient(lambda x: nn.layer_norm(x) * x), [("n", "m")], 1),
    "gradient of attention": Generic(gradient(attention), [(2, "n", 4), (2, "m", 4)], 1),
    "gradient of a scan": Generic(gradient(running_sum), ROWS, least=2),
    "gradient of a classifier": Generic(gradient(classifier), IMAGES, least=2, exports=False),
}
