"""Morphology of masks, in which any element but zero is true."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from strida.chunked import lazy
from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.errors import ArgumentError, DTypeError
from strida.core.spec import Shape
from strida.ndimage.arguments import (
    Axes,
    FilterError,
    Ints,
    array_for,
    chosen_axes,
    reversed_origins,
    window_of,
)
from strida.ndimage.order import extreme
from strida.ndimage.running import converted, public, refuse_complex, unwrapped
from strida.tensor.symbolic import Symbolic

__all__ = [
    "binary_closing", "binary_dilation", "binary_erosion", "binary_opening",
    "generate_binary_structure",
]  # fmt: skip


def generate_binary_structure(rank: int, connectivity: int) -> Array:
    """The neighbours that differ from the centre along at most `connectivity` axes."""
    steps = np.abs(np.indices((3,) * max(rank, 0)) - 1).sum(axis=0)
    return np.asarray(steps <= max(connectivity, 1))


class _Steps(NamedTuple):
    structure: Array
    iterations: int  # Below 1, until nothing changes.
    mask: Any  # The elements that may change, or None for all.
    border: bool
    origin: Ints
    axes: Shape

    @classmethod
    def of(
        cls,
        x: Any,
        structure: Any,
        iterations: int,
        mask: Any,
        border: int,
        origin: Ints,
        axes: Axes,
    ) -> "_Steps":
        refuse_complex(x.dtype)
        axes = chosen_axes(axes, x.ndim)
        if not isinstance(iterations, int | np.integer):
            raise DTypeError(f"iterations must be an int, not {iterations!r}")
        if iterations < 1 and (lazy.is_lazy(x) or isinstance(x, Symbolic)):
            raise ArgumentError("repeating until nothing changes needs the values; give iterations")
        if structure is None:
            structure = generate_binary_structure(len(axes), 1)
        if mask is not None and (mask := converted(unwrapped(mask), dtypes.BOOL)).shape != x.shape:
            raise FilterError(f"mask has the shape {mask.shape}, but the input has {x.shape}")
        if mask is not None and lazy.is_lazy(mask) != lazy.is_lazy(x):
            mask = np.asarray(mask)  # Dask's arrays and tensors combine only with NumPy's.
        structure = array_for(structure, bool, axes, "structure")
        return cls(structure, int(iterations), mask, bool(border), origin, axes)

    def erode(self, x: Any) -> Any:
        return self._repeat("min", converted(x, dtypes.BOOL))

    def dilate(self, x: Any) -> Any:
        origin = reversed_origins(self.origin, self.structure.shape, self.axes)
        mirrored = self._replace(structure=np.asarray(np.flip(self.structure)), origin=origin)
        return mirrored._repeat("max", converted(x, dtypes.BOOL))

    def _repeat(self, reducer: str, x: Any) -> Any:
        earlier = x  # Brent's way to notice a cycle: compare with the state at a power of two.
        for count in range(self.iterations) if self.iterations > 0 else itertools.count(1):
            before, x = x, self._step(reducer, x)
            if self.iterations < 1:
                if not (x ^ before).any():
                    break
                if not (x ^ earlier).any():
                    raise ArgumentError("with this structure the result never stops changing")
                earlier = x if count.bit_count() == 1 else earlier
        return x

    def _step(self, reducer: str, x: Any) -> Any:
        if self.structure.any():
            window = window_of(self.structure.shape, self.origin, self.axes, x.ndim, self.structure)
            y = extreme(reducer, x, window, None, "constant", self.border, self.axes)
        else:  # All of no elements are true, and none is.
            y = x | True if reducer == "min" else x & False
        return y if self.mask is None else (y & self.mask) | (x & ~self.mask)


def _as_output(mask: Any, output: Any) -> Any:
    refuse_complex(output)
    return converted(mask, output or dtypes.BOOL)


# `brute_force` chooses among SciPy's algorithms, and changes no result.
# fmt: off
@public
def binary_erosion(input: Any, structure: Any = None, iterations: int = 1, mask: Any = None,
                   output: Any = None, border_value: int = 0, origin: Ints = 0,
                   brute_force: bool = False, *, axes: Axes = None) -> Any:
    """True where all the elements under the structure are."""
    steps = _Steps.of(input, structure, iterations, mask, border_value, origin, axes)
    return _as_output(steps.erode(input), output)


@public
def binary_dilation(input: Any, structure: Any = None, iterations: int = 1, mask: Any = None,
                    output: Any = None, border_value: int = 0, origin: Ints = 0,
                    brute_force: bool = False, *, axes: Axes = None) -> Any:
    """True where any element under the mirrored structure is."""
    steps = _Steps.of(input, structure, iterations, mask, border_value, origin, axes)
    return _as_output(steps.dilate(input), output)


@public
def binary_opening(input: Any, structure: Any = None, iterations: int = 1, output: Any = None,
                   origin: Ints = 0, mask: Any = None, border_value: int = 0,
                   brute_force: bool = False, *, axes: Axes = None) -> Any:
    """An erosion and then a dilation, which removes small objects."""
    steps = _Steps.of(input, structure, iterations, mask, border_value, origin, axes)
    return _as_output(steps.dilate(steps.erode(input)), output)


@public
def binary_closing(input: Any, structure: Any = None, iterations: int = 1, output: Any = None,
                   origin: Ints = 0, mask: Any = None, border_value: int = 0,
                   brute_force: bool = False, *, axes: Axes = None) -> Any:
    """A dilation and then an erosion, which fills small holes."""
    steps = _Steps.of(input, structure, iterations, mask, border_value, origin, axes)
    return _as_output(steps.erode(steps.dilate(input)), output)
# fmt: on
