"""The sliding-window attributes that pooling and convolution share."""

from collections.abc import Sequence
from typing import TypedDict

from strida.core import shapes
from strida.core.errors import ShapeError
from strida.core.pool_config import Padding, Sizes
from strida.tensor.tensor import Tensor

AUTO_PADS = ("NOTSET", "SAME_LOWER", "SAME_UPPER", "VALID")


class WindowOptions(TypedDict):
    """The keyword arguments that `PoolConfig` and `nn.conv` share."""

    stride: Sizes
    padding: Padding
    dilation: Sizes


def pad_pairs(pads: Sequence[int], rank: int) -> tuple[tuple[int, int], ...]:
    """(before, after) for each axis. ONNX lists all the befores first."""
    if len(pads) not in (0, 2 * rank):
        raise ShapeError(f"pads {pads} needs two entries for each of {rank} spatial axes")
    return tuple(zip(pads[:rank], pads[rank:], strict=True)) or ((0, 0),) * rank


def window_options(
    x: Tensor, auto_pad: str, pads: Sequence[int], strides: Sequence[int], dilations: Sequence[int]
) -> WindowOptions:
    shapes.one_of(auto_pad or "NOTSET", AUTO_PADS, "auto_pad")
    padding = pad_pairs(pads, x.ndim - 2) if auto_pad in ("", "NOTSET") else auto_pad.lower()
    return {"stride": strides or 1, "padding": padding, "dilation": dilations or 1}
