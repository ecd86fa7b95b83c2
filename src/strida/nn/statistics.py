"""Means, variances and norms that survive large offsets and magnitudes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strida.functions.arithmetic import clip, isfinite, root, sqrt, square, where
from strida.functions.types import cast
from strida.tensor.tensor import Tensor
from strida.transforms.gradients import stop_gradient


class Moments(NamedTuple):
    """The corrected two-pass algorithm. All but the deviations keep their axes at extent 1.

    A rounded mean is a few last digits off, which is as much as the whole spread of a nearly
    constant row. So it serves only as a pivot, and the deviations' own mean corrects it.
    """

    pivot: Tensor
    deviations: Tensor  # x - pivot
    correction: Tensor  # mean - pivot
    unit: Tensor | float  # A power of two that keeps the squares in range.
    scaled_variance: Tensor  # variance * unit ** 2

    @property
    def mean(self) -> Tensor:
        return self.pivot + self.correction

    @property
    def variance(self) -> Tensor:
        return self.scaled_variance / self.unit / self.unit

    def inverse_std(self, eps: float) -> Tensor:
        """1 / sqrt(variance + eps)"""
        return self.unit / sqrt(self.scaled_variance + eps * self.unit * self.unit)

    def centred_times(self, factor: Tensor) -> Tensor:
        """(x - mean) * factor, which is exactly zero where x is constant."""
        # As a sum, it shares the reduction of dy with the gradient of a bias.
        return self.deviations * factor + -self.correction * factor


def moments(x: Tensor, axes: int | Sequence[int]) -> Moments:
    """The mean and the variance of float32 or float64 values along axes."""
    rough, largest = stop_gradient(x).mean(axes, keepdims=True), _largest(x, axes)
    # Where the sum overflows, the largest value serves.
    pivot = where(~isfinite(rough), where(rough < 0, -largest, largest), rough)
    deviations, unit = x - pivot, _unit(largest)
    scaled = deviations * unit
    correction = scaled.mean(axes, keepdims=True)
    variance = abs(square(scaled).mean(axes, keepdims=True) - square(correction))
    # Without any variance, eps is all that is left, and the unit would make it underflow.
    return Moments(pivot, deviations, correction / unit, where(variance == 0, 1, unit), variance)


def _largest(x: Tensor, axes: int | Sequence[int]) -> Tensor:
    sizes = abs(stop_gradient(x))
    is_empty = 0 in [x.shape[axis] for axis in ([axes] if isinstance(axes, int) else axes)]
    return sizes.sum(axes, keepdims=True) if is_empty else sizes.max(axes, keepdims=True)


def _unit(magnitude: Tensor) -> Tensor:
    """1, or for a huge magnitude a power of two that lets any finite number be squared."""
    exponent = np.finfo(magnitude.dtype).maxexp
    is_huge = magnitude > 2.0 ** (exponent * 5 // 16)
    return where(is_huge, 2.0 ** -(exponent // 2 + 4), cast(1, magnitude.dtype))


def inverse_rms(x: Tensor, axes: int | Sequence[int], eps: float) -> Tensor:
    """1 / sqrt(mean(x * x) + eps)"""
    unit = _unit(abs(stop_gradient(x)).sum(axes, keepdims=True))
    return unit / sqrt(square(x * unit).mean(axes, keepdims=True) + eps * unit * unit)


def p_norm(x: Tensor, axes: int | Sequence[int], p: float) -> Tensor:
    """For a finite, positive p. Its gradient at zero is zero."""
    if p == 1:
        return abs(x).sum(axes, keepdims=True)
    largest = _largest(x, axes)
    # Scaling rounds, so it is kept for the powers that would leave the type's range.
    info = np.finfo(x.dtype)
    limit = 2.0 ** (info.maxexp / 2 / max(p, 1))
    is_extreme = (largest > limit) | (largest < 1 / limit)
    factor = 1 / where(is_extreme, clip(largest, float(info.tiny), float(1 / info.tiny)), 1)
    powers = square(x * factor) if p == 2 else abs(x * factor) ** p
    return root(powers.sum(axes, keepdims=True), p) / factor
