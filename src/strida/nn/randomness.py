"""Dropout and initial weights. Equal seeds give equal numbers, and there is no hidden state."""

import math
import numbers
from typing import Any

import numpy as np

from strida.core import dtypes, shapes
from strida.core.errors import ArgumentError, DTypeError, ShapeError
from strida.functions.arithmetic import where
from strida.functions.creation import asarray
from strida.functions.types import astype, floating
from strida.nn.activations import rounded_like
from strida.tensor.dispatch import emit
from strida.tensor.eager import composite
from strida.tensor.symbolic import plain
from strida.tensor.tensor import Tensor, as_tensor
from strida.transforms.jit import jit

UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Its fraction, times 2**64.
# The shifts and factors that finish MurmurHash3. Each bit that goes in flips about half the rest.
MIXERS = {
    UINT32: ((16, 0x85EBCA6B), (13, 0xC2B2AE35)),
    UINT64: ((33, 0xFF51AFD7ED558CCD), (33, 0xC4CEB9FE1A85EC53)),
}


def _mixed(bits: Tensor) -> Tensor:
    for shift, factor in MIXERS[bits.dtype]:
        bits = (bits ^ (bits >> shift)) * factor
    return bits ^ (bits >> MIXERS[bits.dtype][0][0])


def _seed_parts(seed: Any) -> list[Any]:
    """An int stays one, so that it can go along with an array on any device."""
    parts = list(seed) if isinstance(seed, tuple | list) else [seed]
    for part in parts:
        is_array = hasattr(part, "dtype") and part.dtype.kind in "iu" and not part.shape
        if not is_array and type(part) is not int:
            raise DTypeError(f"a seed is an int, or a tuple of ints, but got {seed!r}")
    if not parts:
        raise ArgumentError("the seed is empty")
    return [(part + 2**63) % 2**64 - 2**63 if type(part) is int else part for part in parts]


@jit(static_argnames="p")  # type: ignore[untyped-decorator]
def _dropped(x: Tensor, seed: list[Any], p: float) -> Tensor:
    key: Any = 0
    for part in seed:
        key = _mixed(astype(asarray(part), UINT64) + key + GOLDEN_RATIO)
    # Two rounds, or the masks of two seeds would be shifted copies of each other.
    bits = emit("positions_like", [x], (UINT32,))
    bits = _mixed(_mixed(bits + astype(key, UINT32)) ^ astype(key >> 32, UINT32))
    is_kept = (bits >> 1) >= round(p * 2**31)
    return rounded_like(where(is_kept, floating(x) * (1 / (1 - p) if p < 1 else 0), 0), x)


@composite
def dropout(x: Any, p: float, *, seed: Any, training: bool = True) -> Tensor:
    """Zero each element with probability p, and scale the others by 1 / (1 - p).

    The seed is an int or a tuple of ints, such as (step, layer), and may be traced.
    """
    p = plain(p)
    if not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
        raise ArgumentError(f"p must be a number from 0 to 1, but got {p!r}")
    result: Tensor = (
        _dropped(as_tensor(x), _seed_parts(seed), p) if training and p else as_tensor(x)
    )
    return result


def _drawn(
    shape: Any, seed: Any, dtype: Any, gain: float, law: str, counts_outputs: bool
) -> Tensor:
    """With a variance of gain**2 over the fan-in, or over its mean with the fan-out."""
    shape, dtype = shapes.as_shape(shape), dtypes.as_dtype(dtype)
    dtypes.require(dtype, dtypes.FLOATS, "the weights")
    if len(shape) < 2:
        raise ShapeError(f"weights are O, I and any spatial axes, but the shape is {shape}")
    fan = ((shape[0] + shape[1]) / 2 if counts_outputs else shape[1]) * math.prod(shape[2:])
    # NumPy pads a seed with zeros and cuts it into words, so both lengths must be fixed.
    parts = np.array([int(part) % 2**64 for part in _seed_parts(seed)], UINT64)
    generator = np.random.default_rng([len(parts), *parts.view(UINT32)])
    if law == "normal":
        values = generator.standard_normal(shape)
    else:
        values = generator.uniform(-math.sqrt(3), math.sqrt(3), shape)
    return asarray((values * (gain / math.sqrt(fan or 1))).astype(dtype))


@composite
def kaiming_normal(
    shape: Any, *, seed: Any, gain: float = 2**0.5, dtype: Any = "float32"
) -> Tensor:
    """Weights of O, I, spatial with a deviation of gain / sqrt(fan-in). The default suits relu."""
    return _drawn(shape, seed, dtype, gain, "normal", counts_outputs=False)


@composite
def kaiming_uniform(
    shape: Any, *, seed: Any, gain: float = 2**0.5, dtype: Any = "float32"
) -> Tensor:
    return _drawn(shape, seed, dtype, gain, "uniform", counts_outputs=False)


@composite
def xavier_normal(shape: Any, *, seed: Any, gain: float = 1.0, dtype: Any = "float32") -> Tensor:
    """As `kaiming_normal`, with the mean of the fan-in and the fan-out."""
    return _drawn(shape, seed, dtype, gain, "normal", counts_outputs=True)


@composite
def xavier_uniform(shape: Any, *, seed: Any, gain: float = 1.0, dtype: Any = "float32") -> Tensor:
    return _drawn(shape, seed, dtype, gain, "uniform", counts_outputs=True)
