"""Pooling, and the window attributes that convolution shares."""

import math
from collections.abc import Sequence
from typing import Any

import strida as sd
from strida.core import shapes
from strida.core.errors import ShapeError
from strida.functions.types import cast, floating
from strida.nn.statistics import p_norm
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import ints
from strida.tensor.tensor import Tensor

AUTO_PADS = ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID")


def pad_pairs(pads: Sequence[int], rank: int) -> tuple[tuple[int, int], ...]:
    if len(pads) not in (0, 2 * rank):
        raise ShapeError(f"pads {pads} needs two entries for each of {rank} spatial axes")
    return tuple(zip(pads[:rank], pads[rank:], strict=True)) or ((0, 0),) * rank


def window_options(
    x: Tensor, auto_pad: str, pads: Any, strides: Any, dilations: Any
) -> dict[str, Any]:
    shapes.one_of(auto_pad or "NOTSET", AUTO_PADS, "auto_pad")
    padding = pad_pairs(pads, x.ndim - 2) if auto_pad in ("", "NOTSET") else auto_pad.lower()
    return {"stride": strides or 1, "padding": padding, "dilation": dilations or 1}


def _config(x: Tensor, window: Any, ceil_mode: int, *attributes: Any) -> sd.PoolConfig:
    options = window_options(x, *attributes)
    is_same = str(options["padding"]).startswith("same")
    return sd.PoolConfig(window, ceil_mode=bool(ceil_mode) and not is_same, **options)


@operator("MaxPool")
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = (),
    pads: Any = (),
    storage_order: int = 0,
    strides: Any = (),
    outputs: int,
) -> Any:
    """ONNX counts its indices through the whole tensor."""
    config = _config(x, kernel_shape, ceil_mode, auto_pad, pads, strides, dilations)
    if outputs == 1:
        return sd.max_pool(x, config)
    y, indices = sd.max_pool(x, config, return_indices=True)
    plane = x.shape[2:]
    if storage_order:
        indices = sd.take(sd.arange(math.prod(plane)).reshape(plane[::-1]).T.reshape(-1), indices)
    planes = sd.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(plane))
    return y, indices + planes * math.prod(plane)


@operator("AveragePool")
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = (),
    pads: Any = (),
    strides: Any = (),
) -> Tensor:
    config = _config(x, kernel_shape, ceil_mode, auto_pad, pads, strides, dilations)
    return sd.avg_pool(x, config, count_include_pad=bool(count_include_pad))


@operator("LpPool")
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = (),
    p: float = 2,
    pads: Any = (),
    strides: Any = (),
) -> Tensor:
    return sd.lp_pool(
        x, _config(x, kernel_shape, ceil_mode, auto_pad, pads, strides, dilations), p=p
    )


@operator("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@operator("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: float = 2) -> Tensor:
    axes = tuple(range(2, x.ndim))
    return cast(p_norm(floating(x), axes, p), x.dtype)


@operator("MaxUnpool")
def max_unpool(
    y: Tensor,
    indices: Tensor,
    shape: Any = None,
    *,
    kernel_shape: Any,
    pads: Any = (),
    strides: Any = (),
) -> Tensor:
    rank = y.ndim - 2
    axes = zip(
        y.shape[2:], kernel_shape, strides or (1,) * rank, pad_pairs(pads, rank), strict=True
    )
    own = (*y.shape[:2], *((n - 1) * step + window - sum(pair) for n, window, step, pair in axes))
    wanted = own if shape is None else tuple(ints(shape))
    flat = sd.max_unpool(y.reshape(-1), indices.reshape(-1), math.prod(wanted), layout="L")
    return flat.reshape(wanted)
