"""Refuses masked arrays, since a conversion to a plain array would drop the mask without a word."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from strida.core.errors import DTypeError

MOST_AXES = 64  # NumPy's limit.
_SEQUENCES = frozenset({list, tuple})
_UNMASKED = frozenset({np.ndarray, *np.ScalarType})


def refuse_masked(value: Any) -> None:
    """Raise if it is a masked NumPy or Dask array, or a nested list with one in it."""
    if isinstance(value, list | tuple):
        _refuse_masked_items(value)
        return
    chunk = value._meta if hasattr(type(value), "numblocks") else value
    if isinstance(chunk, np.ndarray) and hasattr(chunk, "mask"):
        raise DTypeError(
            "a masked array would lose its mask; pass x.filled(value), or for Dask "
            "dask.array.ma.filled(x, value), and pool it with nodata=value"
        )


def _refuse_masked_items(items: Sequence[Any]) -> None:
    """Search a nested list one level at a time, so that plain numbers cost no call each."""
    for _ in range(MOST_AXES):
        kinds = set(map(type, items))
        if kinds <= _UNMASKED:
            return
        if not kinds <= _SEQUENCES:
            for item in items:
                if not isinstance(item, list | tuple):
                    refuse_masked(item)
            items = [item for item in items if isinstance(item, list | tuple)]
        items = list(chain.from_iterable(items))
