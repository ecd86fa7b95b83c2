"""Dropout. Its mask is a hash of the seed and each element's position, so it has no state."""

import numbers

import numpy as np

from strida.core.errors import ArgumentError
from strida.functions.arithmetic import where
from strida.functions.creation import asarray
from strida.functions.types import astype, floating
from strida.nn.activations import rounded_like
from strida.nn.seeds import Seed, SeedPart, seed_parts
from strida.ops.attributes import ToType
from strida.tensor.dispatch import emit
from strida.tensor.eager import composite
from strida.tensor.symbolic import plain
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor
from strida.transforms.jit import jit

UINT32, UINT64 = np.dtype("uint32"), np.dtype("uint64")
GOLDEN_RATIO = 0x9E3779B97F4A7C15  # Its fraction, times 2**64.
# The shifts and factors that finish MurmurHash3. Each bit that goes in flips about half the rest.
MIXERS = {
    UINT32: ((16, 0x85EBCA6B), (13, 0xC2B2AE35)),
    UINT64: ((33, 0xFF51AFD7ED558CCD), (33, 0xC4CEB9FE1A85EC53)),
}


def _mix(bits: Tensor) -> Tensor:
    for shift, factor in MIXERS[bits.dtype]:
        bits = (bits ^ (bits >> shift)) * factor
    return bits ^ (bits >> MIXERS[bits.dtype][0][0])


@jit(static_argnames="p")
def _dropout(x: Tensor, seed: list[SeedPart], p: float) -> Tensor:
    key: Tensor | int = 0
    for part in seed:
        key = _mix(astype(asarray(part), UINT64) + key + GOLDEN_RATIO)
    # Two rounds, or the masks of two seeds would be shifted copies of each other.
    bits = emit("positions_like", [x], ToType(UINT32))
    bits = _mix(_mix(bits + astype(key, UINT32)) ^ astype(key >> 32, UINT32))
    is_kept = (bits >> 1) >= round(p * 2**31)
    return rounded_like(where(is_kept, floating(x) * (1 / (1 - p) if p < 1 else 0), 0), x)


@composite
def dropout(x: ArrayLike, p: float, *, seed: Seed, training: bool = True) -> Tensor:
    """Zero each element with probability p, and scale the others by 1 / (1 - p).

    The seed is an int or a tuple of ints, such as (step, layer), and may be traced.
    """
    p = plain(p)
    if not isinstance(p, numbers.Real) or not 0 <= float(p) <= 1:
        raise ArgumentError(f"p must be a number from 0 to 1, but got {p!r}")
    x = as_tensor(x)
    return _dropout(x, seed_parts(seed), float(p)) if training and p else x
