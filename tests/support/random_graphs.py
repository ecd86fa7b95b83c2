"""Random functions of a few arrays, built from operators that keep values moderate."""

import random

import numpy as np

import strida as sd


def _axes(rng, x):
    return tuple(rng.sample(range(x.ndim), rng.randint(0, x.ndim)))


def _reduction(rng, x, y):
    names = ["sum", "max", "min"] + ["mean", "var"] * (x.dtype.kind == "f")
    result = getattr(sd, rng.choice(names))(x, axis=_axes(rng, x), keepdims=rng.random() < 0.7)
    return sd.astype(result, x.dtype)


def _slice(rng, x, y):
    parts = [slice(None)] * 3 + [slice(None, None, -1), slice(None, None, 2), slice(-3, None), 0]
    return x[tuple(rng.choice(parts) for _ in x.shape)]


def _pool(rng, x, y):
    pool = rng.choice([sd.max_pool, sd.min_pool, sd.avg_pool])
    layout = rng.choice({2: ["HW", "LC"], 3: ["NCL", "HWC"]}.get(x.ndim, ["NCHW", "NHWC"]))
    return pool(x, 3, stride=rng.choice([1, 1, 2]), padding=1, layout=layout)


def _constant(rng, x):
    return np.asarray(
        np.random.default_rng(rng.getrandbits(16)).normal(0, 2, x.shape[-1:]), x.dtype
    )


STEPS = [
    *[lambda rng, x, y: x + y, lambda rng, x, y: x - y, lambda rng, x, y: sd.maximum(x, y)] * 2,
    *[_reduction] * 5,
    *[_slice, _pool] * 2,
    lambda rng, x, y: sd.clip(x * y, -50, 50),
    lambda rng, x, y: sd.where(x > 0.37, y, -x),
    lambda rng, x, y: x * rng.choice([2, -1, 3]),
    lambda rng, x, y: x + _constant(rng, x),
    lambda rng, x, y: sd.tanh(x) if x.dtype.kind == "f" else x // 3,
    lambda rng, x, y: sd.exp(-sd.square(x)) if x.dtype.kind == "f" else x % 5,
    lambda rng, x, y: x - _reduction(rng, x, y),
    lambda rng, x, y: sd.permute_dims(x, rng.sample(range(x.ndim), x.ndim)),
    lambda rng, x, y: sd.reshape(x, rng.choice([(-1,), (*x.shape[-1:], -1), (1, *x.shape)])),
    lambda rng, x, y: sd.broadcast_to(x, y.shape),
    lambda rng, x, y: sd.concat([x, y], axis=rng.choice([0, -1])),
    lambda rng, x, y: sd.roll(x, 2, axis=-1),
    lambda rng, x, y: sd.tril(x),
    lambda rng, x, y: sd.cumulative_sum(x, axis=-1),
    lambda rng, x, y: sd.take(x, np.array([0, -1, 0]), axis=0),
    lambda rng, x, y: sd.clip(x @ y, -50, 50),
    lambda rng, x, y: sd.clip(x @ y.mT, -50, 50),
]


def random_graph(rng, dtype):
    """A function and its inputs. Steps whose shapes do not fit are drawn again."""
    shape = tuple(rng.choice([1, 2, 3, 5, 19]) for _ in range(rng.randint(2, 4)))
    generator, seed = np.random.default_rng(rng.getrandbits(32)), rng.getrandbits(32)
    inputs = [generator.normal(0, 3, each).astype(dtype) for each in (shape, shape, shape[-1:])]

    def f(*values):
        rng, values = random.Random(seed), list(values)
        while len(values) < 24:
            x, y = rng.choice(values[-3:]), rng.choice(values)
            try:
                made = rng.choice(STEPS)(rng, x, y)
            except sd.ShapeError:
                continue
            values += [made] if made.size < 50_000 and made.ndim <= 4 else []
        return [values[-1], *rng.sample(values, 3)]

    return f, inputs
