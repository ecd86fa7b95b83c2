"""Discrete Fourier transforms along one axis."""

from typing import Any

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dtypes import Array
from strida.core.errors import ShapeError
from strida.core.spec import Spec
from strida.ops.attributes import Fourier
from strida.ops.definition import define, result_type
from strida.ops.registry import ArrayOperator

NORMS = ("backward", "ortho", "forward")


def _transform(name: str, summary: str, takes_half: bool, gives_half: bool) -> ArrayOperator:
    """The spectrum of n real numbers is symmetric, so only n // 2 + 1 terms of it are kept."""

    def function(x: Array, *options: Any) -> Any:
        values = x.astype(dtypes.accumulator(x.dtype), copy=False)
        return getattr(np.fft, name)(values, *options)  # NumPy loads the module on first use.

    def infer(x: Spec, n: int | None, axis: int, norm: str) -> Spec:
        shapes.one_of(norm, NORMS, "norm")
        axis = shapes.as_axis(axis, x.ndim)
        given = 2 * (x.shape[axis] - 1) if takes_half else x.shape[axis]
        points = given if n is None else shapes.as_int(n, "n")
        if points < 1:
            raise ShapeError(f"it needs at least one point, but has {points}")
        shape = shapes.with_extent(x.shape, axis, points // 2 + 1 if gives_half else points)
        return Spec(shape, result_type(function, [x], 2))

    return define(name, summary, function, infer, record=Fourier)


FFT = _transform("fft", "The Fourier transform", False, False)
IFFT = _transform("ifft", "The inverse of fft", False, False)
RFFT = _transform("rfft", "The Fourier transform of real numbers", False, True)
IRFFT = _transform("irfft", "The inverse of rfft", True, False)
HFFT = _transform("hfft", "The Fourier transform of a Hermitian signal", True, False)
IHFFT = _transform("ihfft", "The inverse of hfft", False, True)
