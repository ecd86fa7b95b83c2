"""Shapes as values, and tensors made from nothing."""

import math
from typing import Any, TypeAlias

import numpy as np

import strida as sd
from strida.core import dtypes, shapes
from strida.core.onnx_types import CODES, dtype_of
from strida.functions.types import cast
from strida.onnx.description import OnnxNode
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import GraphBreak, along, filled, ints, number, on_host, tensor
from strida.tensor.symbolic import is_tracing
from strida.tensor.tensor import Tensor

RANDOM = ("Bernoulli", "Dropout", "Multinomial", "RandomNormal", "RandomNormalLike",
          "RandomUniform", "RandomUniformLike")  # fmt: skip
FLOAT = CODES["float"]
Seed: TypeAlias = "np.random.Generator | None"


@operator("Shape")
def shape_of(x: Tensor, *, start: int = 0, end: int | None = None) -> Tensor:
    return tensor(x.shape[start:end], np.int64)


@operator("Size")
def size_of(x: Tensor) -> Tensor:
    return tensor(x.size, np.int64)


@operator("ConstantOfShape")
def constant_of_shape(shape: Tensor, *, value: Any = None) -> Tensor:
    value = np.float32(0) if value is None else value
    return filled(value.reshape(()), ints(shape), value.dtype)


@operator("Range")
def range_of(start: Tensor, limit: Tensor, delta: Tensor, *, stash_type: int = FLOAT) -> Tensor:
    first, stop, step = number(start), number(limit), number(delta)
    count = math.ceil((stop - first) / step) if type(step) is float else -((first - stop) // step)
    return tensor(first + np.arange(max(count, 0)) * step, start.dtype)


@operator("EyeLike")
def eye_like(x: Tensor, *, dtype: int = 0, k: int = 0) -> Tensor:
    return sd.eye(*x.shape, k=k, dtype=dtype_of(dtype) if dtype else x.dtype)


@operator("OneHot")
def one_hot(indices: Tensor, depth: Tensor, values: Tensor, *, axis: int = -1) -> Tensor:
    count, axis = int(number(depth)), shapes.as_axis(axis, indices.ndim + 1)
    places = sd.expand_dims(cast(indices, dtypes.INT64), axis)
    places = sd.where(places < 0, places + count, places)
    return sd.where(places == along(sd.arange(count), axis, places.ndim), values[1], values[0])


def is_random(node: OnnxNode) -> bool:
    """A Dropout can draw only if it has a third input, which asks for training."""
    return node.op in RANDOM and (node.op != "Dropout" or any(node.inputs[2:]))


def seeded_generator(seed: float) -> "np.random.Generator":
    """What a loaded node holds as its `seed`, so that each draw goes on from the one before."""
    return np.random.default_rng(int(seed) % 2**64)


def _generator(seed: Seed) -> "np.random.Generator":
    if is_tracing():
        raise GraphBreak("a trace would freeze its random numbers; run the model outside jit")
    return np.random.default_rng() if seed is None else seed


@operator("RandomNormal", "RandomNormalLike")
def random_normal(
    like: Any = None,
    *,
    shape: Any = (),
    dtype: int = 0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: Seed = None,
) -> Tensor:
    return _drawn(_generator(seed).normal(mean, scale, getattr(like, "shape", shape)), like, dtype)


@operator("RandomUniform", "RandomUniformLike")
def random_uniform(
    like: Any = None,
    *,
    shape: Any = (),
    dtype: int = 0,
    low: float = 0.0,
    high: float = 1.0,
    seed: Seed = None,
) -> Tensor:
    return _drawn(_generator(seed).uniform(low, high, getattr(like, "shape", shape)), like, dtype)


def _drawn(numbers: Any, like: Any, dtype: int) -> Tensor:
    return tensor(numbers, dtype_of(dtype) if dtype else getattr(like, "dtype", dtypes.FLOAT32))


@operator("Bernoulli")
def bernoulli(p: Tensor, *, dtype: int = 0, seed: Seed = None) -> Tensor:
    return _drawn(_generator(seed).random(p.shape) < on_host(p), p, dtype)


@operator("Multinomial")
def multinomial(
    logits: Tensor, *, dtype: int = CODES["int32"], sample_size: int = 1, seed: Seed = None
) -> Tensor:
    noise = _generator(seed).gumbel(size=(len(logits), sample_size, logits.shape[1]))
    return _drawn((on_host(logits)[:, None] + noise).argmax(2), None, dtype)


@operator("Dropout")
def dropout(
    x: Tensor, ratio: Any = None, training: Any = None, *, seed: Seed = None, opset: int
) -> tuple[Tensor, Tensor]:
    if training is None or not number(training):
        return x, filled(1, x.shape, dtypes.BOOL if opset >= 10 else x.dtype)
    share = 0.5 if ratio is None else number(ratio)
    kept = tensor(_generator(seed).random(x.shape) >= share)
    return sd.where(kept, x * (1 / (1 - share)), 0), kept
