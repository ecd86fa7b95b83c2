"""The pooling functions that sort each window."""

from strida.core.dtypes import Number
from strida.core.pool_config import Padding, Sizes
from strida.functions.pooling.functions import Window
from strida.functions.pooling.options import sliding
from strida.tensor.dispatch import apply
from strida.tensor.eager import composite
from strida.tensor.tensor import ArrayLike, Tensor

__all__ = ["median_pool", "median_pool_grad", "mode_pool"]

_MEDIAN, _MODE = sliding("median"), sliding("mode")


def median_pool(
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
    """The middle value of each window, or the lower of the two."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata)
    return apply("median_pool", (x,), _MEDIAN, options, out, sync)


def mode_pool(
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
    """The most frequent value of each window, or the smallest of several. It suits labels."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata)
    return apply("mode_pool", (x,), _MODE, options, out, sync)


@composite
def median_pool_grad(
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
    """The gradient of `median_pool`, in dy's type. The first element with the median gets it."""
    options = (window, stride, padding, dilation, ceil_mode, layout, nodata)
    y = apply("median_pool", (x,), _MEDIAN, options, None, sync)
    return apply("median_pool_grad", (x, dy, y), _MEDIAN, options, out, sync)
