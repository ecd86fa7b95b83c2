"""The seeds that dropout and the initialisers take."""

from typing import TypeAlias

import numpy as np

from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, DTypeError
from strida.tensor.tensor import Tensor

ARRAY_TYPES = (Tensor, np.ndarray, np.generic)
# An array holds one integer, and may be traced.
SeedPart: TypeAlias = int | np.integer | Array | Tensor
Seed: TypeAlias = SeedPart | tuple[SeedPart, ...]


def seed_parts(seed: Seed) -> list[SeedPart]:
    """The seed as a list. Python's ints stay ints, so that they suit an array on any device."""
    parts = list(seed) if isinstance(seed, tuple | list) else [seed]
    for part in parts:
        is_array = isinstance(part, ARRAY_TYPES) and part.dtype.kind in "iu" and not part.shape
        if not is_array and type(part) is not int:
            raise DTypeError(f"a seed is an int, or a tuple of ints, but got {seed!r}")
    if not parts:
        raise ArgumentError("the seed is empty")
    return [(part + 2**63) % 2**64 - 2**63 if type(part) is int else part for part in parts]
