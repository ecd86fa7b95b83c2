"""PyTorch's options for pooling and convolution, in strida's terms."""

from collections.abc import Sequence
from typing import TypeVar

from strida.core.pool_config import PoolConfig
from strida.ops.pooling.attributes import Pooling

T = TypeVar("T")
POOLED_AXES = {1: "L", 2: "HW", 3: "DHW"}


def per_axis(option: T | Sequence[T], rank: int) -> tuple[T, ...]:
    values = tuple(option) if isinstance(option, Sequence) else (option,)
    return values * rank if len(values) == 1 else values


def layout_of(ndim: int, rank: int) -> str:
    """Of an input that has `rank` pooled axes, and may lack the batch axis."""
    return ("NC" + POOLED_AXES[rank])[-ndim:]


def sliding(
    reducer: str,
    layout: str,
    window: tuple[int, ...],
    stride: tuple[int, ...],
    padding: tuple[int, ...],
    dilation: tuple[int, ...],
    ceil_mode: bool,
    counts_padding: bool = False,
) -> Pooling:
    config = PoolConfig(
        window,
        stride=stride,
        padding=padding,
        dilation=dilation,
        ceil_mode=ceil_mode,
        layout=layout,
    )
    return Pooling(reducer, config, count_include_pad=counts_padding)
