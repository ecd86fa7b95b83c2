"""Fourier transforms, in NumPy at a graph break. ONNX keeps a complex number as two floats."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from strida.core import dtypes, shapes
from strida.core.dtypes import Array
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import number, on_host, tensor
from strida.tensor.tensor import Tensor


def _from_pairs(x: Tensor) -> Array:
    parts = on_host(x).astype(dtypes.accumulator(x.dtype))
    joined: Array = parts[..., 0] if x.shape[-1] == 1 else parts[..., 0] + 1j * parts[..., 1]
    return joined


def _to_pairs(numbers: Array, like: Tensor) -> Tensor:
    parts = [numbers.real, numbers.imag] if numbers.dtype.kind == "c" else [numbers]
    return tensor(np.stack(parts, -1), like.dtype)


def _forward(signal: Array, length: int | None, axis: int, onesided: int) -> Array:
    spectrum: Array = np.fft.fft(signal, length, axis)
    return spectrum.take(range(spectrum.shape[axis] // 2 + 1), axis) if onesided else spectrum


@operator("DFT")
def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Tensor:
    chosen = shapes.as_axis((-2 if opset >= 20 else 1) if axis is None else number(axis), x.ndim)
    count = None if length is None else number(length)
    if inverse:
        return _to_pairs(
            (np.fft.irfft if onesided else np.fft.ifft)(_from_pairs(x), count, chosen), x
        )
    return _to_pairs(_forward(_from_pairs(x), count, chosen, onesided), x)


@operator("STFT")
def stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = _from_pairs(x[..., None] if x.ndim == 2 else x)
    default_length = signal.shape[1] if window is None else len(window)
    frames = sliding_window_view(signal, default_length if length is None else number(length), 1)
    frames = frames[:, :: number(step)] * (1 if window is None else on_host(window).astype(float))
    return _to_pairs(_forward(frames, None, 2, onesided), x)
