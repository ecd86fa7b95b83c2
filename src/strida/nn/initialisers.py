"""Initial weights. Equal seeds give equal numbers, and there is no hidden state."""

import math
from collections.abc import Sequence

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import DTypeLike
from strida.core.errors import ShapeError
from strida.functions.creation import asarray
from strida.nn.seeds import Seed, seed_parts
from strida.tensor.eager import composite
from strida.tensor.tensor import Tensor


def _draw_weights(
    shape: Sequence[int],
    seed: Seed,
    dtype: DTypeLike,
    gain: float,
    distribution: str,
    uses_fan_out: bool,
) -> Tensor:
    """Random weights with a variance of gain**2 over the fan-in, or its mean with the fan-out."""
    shape, dtype = shapes.as_shape(shape), dtypes.as_dtype(dtype)
    dtypes.require(dtype, dtypes.FLOATS, "the weights")
    if len(shape) < 2:
        raise ShapeError(f"weights are O, I and any spatial axes, but the shape is {shape}")
    fan = ((shape[0] + shape[1]) / 2 if uses_fan_out else shape[1]) * math.prod(shape[2:])
    # NumPy pads a seed with zeros and cuts it into words, so both lengths must be fixed.
    parts = np.array([int(part) % 2**64 for part in seed_parts(seed)], np.uint64)
    generator = np.random.default_rng([len(parts), *parts.view(np.uint32)])
    if distribution == "normal":
        values = generator.standard_normal(shape)
    else:
        values = generator.uniform(-math.sqrt(3), math.sqrt(3), shape)
    return asarray((values * (gain / math.sqrt(fan or 1))).astype(dtype))


@composite
def kaiming_normal(
    shape: Sequence[int], *, seed: Seed, gain: float = 2**0.5, dtype: DTypeLike = "float32"
) -> Tensor:
    """Weights of O, I, spatial with a deviation of gain / sqrt(fan-in). The default suits relu."""
    return _draw_weights(shape, seed, dtype, gain, "normal", uses_fan_out=False)


@composite
def kaiming_uniform(
    shape: Sequence[int], *, seed: Seed, gain: float = 2**0.5, dtype: DTypeLike = "float32"
) -> Tensor:
    """As `kaiming_normal`, from a uniform distribution with the same variance."""
    return _draw_weights(shape, seed, dtype, gain, "uniform", uses_fan_out=False)


@composite
def xavier_normal(
    shape: Sequence[int], *, seed: Seed, gain: float = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    """As `kaiming_normal`, with the mean of the fan-in and the fan-out."""
    return _draw_weights(shape, seed, dtype, gain, "normal", uses_fan_out=True)


@composite
def xavier_uniform(
    shape: Sequence[int], *, seed: Seed, gain: float = 1.0, dtype: DTypeLike = "float32"
) -> Tensor:
    """As `xavier_normal`, from a uniform distribution with the same variance."""
    return _draw_weights(shape, seed, dtype, gain, "uniform", uses_fan_out=True)
