"""The pooling functions that users call. docs/pooling.md gives their exact meaning.

Each hands its options on with the parser that checks them, which runs only the first time that
those options are seen. With `sync=False`, a call that would need a transfer is refused.
"""

import numbers
from typing import Any, TypeAlias

from strida.core.dtypes import Number
from strida.core.pool_config import Padding, PoolConfig, Sizes
from strida.functions.pooling.options import adaptive, sliding, unpooling, with_input_shape
from strida.tensor.dispatch import Parser, apply
from strida.tensor.tensor import ArrayLike, Tensor, is_stored

__all__ = [
    "adaptive_avg_pool", "adaptive_avg_pool_grad", "adaptive_max_pool", "adaptive_max_pool_grad",
    "avg_pool", "avg_pool_grad", "lp_pool", "lp_pool_grad", "max_pool", "max_pool_grad",
    "max_unpool", "min_pool", "min_pool_grad", "sum_pool", "sum_pool_grad",
]  # fmt: skip

Window: TypeAlias = Sizes | PoolConfig

_MAX = sliding("max", "ties", "return_indices")
_MIN = sliding("min", "ties", "return_indices")
_AVG = sliding("avg", "count_include_pad")
_SUM = sliding("sum")
_LP = sliding("lp", "p")
_ADAPTIVE_MAX = adaptive("max", "ties", "return_indices")
_ADAPTIVE_AVG = adaptive("avg")


def max_pool(
    x: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    return_indices: bool = False,
    ties: str = "first",
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Any:
    """The largest element of each window; with `return_indices`, also where it lies."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata, ties, return_indices)
    return apply("max_pool", (x,), _MAX, options, out, sync)


def min_pool(
    x: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    return_indices: bool = False,
    ties: str = "first",
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Any:
    """The smallest element of each window; with `return_indices`, also where it lies."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata, ties, return_indices)
    return apply("min_pool", (x,), _MIN, options, out, sync)


def avg_pool(
    x: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    count_include_pad: bool = False,
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The mean of each window. Integers round half to even from the exact sum."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata, count_include_pad)
    return apply("avg_pool", (x,), _AVG, options, out, sync)


def sum_pool(
    x: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The sum of each window. Integers widen to 64 bits."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata)
    return apply("sum_pool", (x,), _SUM, options, out, sync)


def lp_pool(
    x: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    p: float = 2,
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The p-norm of each window. Integers give float64."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata, p)
    return apply("lp_pool", (x,), _LP, options, out, sync)


def adaptive_max_pool(
    x: ArrayLike,
    output_size: Sizes,
    *,
    layout: str | None = None,
    return_indices: bool = False,
    ties: str = "first",
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Any:
    """The largest element of each of `output_size` bins. Size 1 is global pooling."""
    options = (output_size, layout, ties, return_indices)
    return apply("adaptive_max_pool", (x,), _ADAPTIVE_MAX, options, out, sync)


def adaptive_avg_pool(
    x: ArrayLike,
    output_size: Sizes,
    *,
    layout: str | None = None,
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The mean of each of `output_size` bins. Size 1 is global pooling."""
    return apply("adaptive_avg_pool", (x,), _ADAPTIVE_AVG, (output_size, layout), out, sync)


def max_unpool(
    y: ArrayLike,
    indices: ArrayLike,
    output_size: Sizes,
    *,
    layout: str | None = None,
    sync: bool = True,
) -> Tensor:
    """Zeros, with each value of `y` at its index.

    `output_size` is the size of each pooled axis, or the whole shape.
    """
    return apply("max_unpool", (y, indices), unpooling, (output_size, layout), None, sync)


def max_pool_grad(
    x: ArrayLike,
    dy: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    ties: str = "first",
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The gradient of `max_pool` with respect to x, in dy's type."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata, ties)
    return apply("max_pool_grad", (x, dy), _MAX, options, out, sync)


def min_pool_grad(
    x: ArrayLike,
    dy: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    ties: str = "first",
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The gradient of `min_pool` with respect to x, in dy's type."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata, ties)
    return apply("min_pool_grad", (x, dy), _MIN, options, out, sync)


def avg_pool_grad(
    x: ArrayLike,
    dy: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    count_include_pad: bool = False,
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The gradient of `avg_pool`, in dy's type. Without `nodata`, x may be just its shape."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata, count_include_pad)
    return _apply_with_shape("avg_pool_grad", x, dy, _AVG, options, out, sync)


def sum_pool_grad(
    x: ArrayLike,
    dy: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The gradient of `sum_pool`, in dy's type. Without `nodata`, x may be just its shape."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata)
    return _apply_with_shape("sum_pool_grad", x, dy, _SUM, options, out, sync)


def lp_pool_grad(
    x: ArrayLike,
    dy: ArrayLike,
    window: Window,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    layout: str | None = None,
    nodata: Number | None = None,
    p: float = 2,
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The gradient of `lp_pool` with respect to x, in dy's type. It is zero where x is."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata, p)
    return apply("lp_pool_grad", (x, dy), _LP, options, out, sync)


def adaptive_max_pool_grad(
    x: ArrayLike,
    dy: ArrayLike,
    output_size: Sizes,
    *,
    layout: str | None = None,
    ties: str = "first",
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The gradient of `adaptive_max_pool` with respect to x, in dy's type."""
    return apply(
        "adaptive_max_pool_grad", (x, dy), _ADAPTIVE_MAX, (output_size, layout, ties), out, sync
    )


def adaptive_avg_pool_grad(
    x: ArrayLike,
    dy: ArrayLike,
    output_size: Sizes,
    *,
    layout: str | None = None,
    out: ArrayLike | None = None,
    sync: bool = True,
) -> Tensor:
    """The gradient of `adaptive_avg_pool`, in dy's type. x may be just its shape."""
    options = (output_size, layout)
    return _apply_with_shape("adaptive_avg_pool_grad", x, dy, _ADAPTIVE_AVG, options, out, sync)


def _apply_with_shape(
    name: str,
    x: ArrayLike,
    dy: ArrayLike,
    parse: Parser,
    options: tuple[object, ...],
    out: ArrayLike | None,
    sync: bool,
) -> Tensor:
    if isinstance(x, Tensor) and is_stored(x) and not parse(*options).gradient_reads_x:
        x = x.shape  # Its values are not needed, so they should not be transferred.
    if isinstance(x, tuple | list) and all(isinstance(n, numbers.Integral) for n in x):
        return apply(name, (dy,), with_input_shape, (x, parse, *options), out, sync)
    return apply(name, (x, dy), parse, options, out, sync)
