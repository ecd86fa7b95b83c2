"""Discrete Fourier transforms, as in the Array API standard.

`n`, or `s` for several axes, is the number of points: the input is cut or padded with zeros to fit.
`norm` says which direction divides by it: "backward", "forward", or with "ortho" both by its root.
"""

from collections.abc import Callable, Sequence

import numpy as np

from strida.core import shapes
from strida.core.device import Device
from strida.core.dtypes import DTypeLike
from strida.core.errors import ArgumentError, ShapeError
from strida.functions.arranging import roll
from strida.functions.creation import asarray
from strida.ops import fourier
from strida.ops.registry import ArrayOperator
from strida.tensor.eager import composite, compute
from strida.tensor.tensor import ArrayLike, Ints, Tensor, as_tensor

__all__ = [
    "fft", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifftn", "ifftshift", "ihfft", "irfft",
    "irfftn", "rfft", "rfftfreq", "rfftn",
]  # fmt: skip


def _one_axis(operator: ArrayOperator) -> Callable[..., Tensor]:
    def call(
        x: ArrayLike, /, *, n: int | None = None, axis: int = -1, norm: str = "backward"
    ) -> Tensor:
        return compute(operator, x, n, axis, norm)

    call.__name__ = call.__qualname__ = operator.name
    call.__doc__ = f"{operator.summary}."
    return call


def _several_axes(last: ArrayOperator, others: ArrayOperator) -> Callable[..., Tensor]:
    def call(
        x: ArrayLike,
        /,
        *,
        s: Sequence[int] | None = None,
        axes: Ints | None = None,
        norm: str = "backward",
    ) -> Tensor:
        result = as_tensor(x)
        *steps, final = _sizes_and_axes(result, s, axes)
        plan = [(others, *step) for step in steps]
        # Real numbers go in at the first step, and come out at the last.
        plan.insert(0 if last is fourier.RFFT else len(plan), (last, *final))
        for operator, n, axis in plan:
            result = compute(operator, result, n, axis, norm)
        return result

    call.__name__ = call.__qualname__ = f"{last.name}n"
    call.__doc__ = f"{last.name} over several axes."
    return composite(call)


def _sizes_and_axes(
    x: Tensor, s: Sequence[int] | None, axes: Ints | None
) -> list[tuple[int | None, int]]:
    chosen = shapes.as_axes(axes, x.ndim)
    sizes = [None] * len(chosen) if s is None else shapes.as_ints(s, "s")
    if not chosen or len(sizes) != len(chosen):
        raise ShapeError(f"it needs at least one axis and a size for each, not {s} for {chosen}")
    return [(x.shape[axis] if n == -1 else n, axis) for n, axis in zip(sizes, chosen, strict=True)]


fft = _one_axis(fourier.FFT)
ifft = _one_axis(fourier.IFFT)
rfft = _one_axis(fourier.RFFT)
irfft = _one_axis(fourier.IRFFT)
hfft = _one_axis(fourier.HFFT)
ihfft = _one_axis(fourier.IHFFT)
fftn = _several_axes(fourier.FFT, fourier.FFT)
ifftn = _several_axes(fourier.IFFT, fourier.IFFT)
rfftn = _several_axes(fourier.RFFT, fourier.FFT)
irfftn = _several_axes(fourier.IRFFT, fourier.IFFT)


def _points(n: int, spacing: float) -> int:
    if shapes.as_int(n, "n") < 1 or spacing == 0:
        raise ArgumentError(f"it needs n of at least 1 and d other than 0, not {n} and {spacing}")
    return int(n)


@composite
def fftfreq(
    n: int, /, *, d: float = 1.0, dtype: DTypeLike | None = None, device: Device | str | None = None
) -> Tensor:
    """The frequency of each term of `fft`, for n samples that are d apart."""
    return asarray(np.fft.fftfreq(_points(n, d), d), dtype=dtype, device=device)


@composite
def rfftfreq(
    n: int, /, *, d: float = 1.0, dtype: DTypeLike | None = None, device: Device | str | None = None
) -> Tensor:
    """The frequency of each term of `rfft`, for n samples that are d apart."""
    return asarray(np.fft.rfftfreq(_points(n, d), d), dtype=dtype, device=device)


def _shifted(x: Tensor, axes: Ints | None, direction: int) -> Tensor:
    axes = shapes.as_axes(axes, x.ndim)
    return roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axis=axes)


@composite
def fftshift(x: ArrayLike, /, *, axes: Ints | None = None) -> Tensor:
    """A spectrum with frequency zero moved to its middle."""
    return _shifted(as_tensor(x), axes, 1)


@composite
def ifftshift(x: ArrayLike, /, *, axes: Ints | None = None) -> Tensor:
    """The inverse of `fftshift`."""
    return _shifted(as_tensor(x), axes, -1)
