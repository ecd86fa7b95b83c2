"""Borders around an array."""

from typing import Any

import numpy as np

from strida.core import shapes
from strida.core.errors import DTypeError, ShapeError
from strida.ops.emitting import Operators
from strida.ops.filtering import continued
from strida.tensor.dispatch import emit
from strida.tensor.eager import composite
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor

__all__ = ["pad"]

# NumPy's names, and those of the filters. The two mean different things by "reflect".
MODES = {
    "constant": "constant", "edge": "nearest", "reflect": "mirror", "symmetric": "reflect",
    "wrap": "wrap",
}  # fmt: skip


def _pairs(value: Any, ndim: int, name: str) -> list[list[Any]]:
    try:
        pairs: list[list[Any]] = np.broadcast_to(np.array(value, object), (ndim, 2)).tolist()
    except ValueError:
        raise ShapeError(
            f"{name} must be a number, a pair, or a pair for each of {ndim} axes, not {value!r}"
        ) from None
    return pairs


def _widths(pad_width: Any, ndim: int) -> list[list[Any]]:
    """A dict gives a number or a pair for some of the axes."""
    if not isinstance(pad_width, dict):
        return _pairs(pad_width, ndim, "pad_width")
    widths = [[0, 0]] * ndim
    for axis, width in pad_width.items():
        widths[shapes.as_axis(axis, ndim)] = _pairs(width, 1, "pad_width")[0]
    return widths


@composite
def pad(
    x: ArrayLike, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tensor:
    """x with elements before and after each axis, as in NumPy.

    `pad_width` may be a dict from axes to widths.
    `mode` is "constant", "edge", "reflect", "symmetric" or "wrap".
    """
    shapes.one_of(mode, tuple(MODES), "mode")
    result: Any = x if isinstance(x, Symbolic) else as_tensor(x)
    start, f = result, Operators(emit)
    values = _pairs(constant_values, result.ndim, "constant_values")
    if any(np.asarray(value).dtype.kind not in "biufc" for pair in values for value in pair):
        raise DTypeError(f"constant_values must hold numbers, not {constant_values!r}")
    for axis, widths in enumerate(_widths(pad_width, result.ndim)):
        before, after = shapes.as_ints(widths, "pad_width")
        if min(before, after) < 0:
            raise ShapeError(f"pad_width must not be negative, but is {pad_width}")
        if mode != "constant" and before + after and not result.shape[axis]:
            raise ShapeError(f"axis {axis} has no elements to repeat in the mode {mode!r}")
        result = continued(f, result, axis, (before, after), MODES[mode], values[axis])
    padded: Tensor = result.copy() if result is start else result
    return padded
