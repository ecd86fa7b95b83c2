"""Pooling and its gradients. PyTorch writes pooling along one axis as that along two."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from strida.core import dtypes
from strida.core.pool_config import AdaptiveConfig
from strida.core.spec import Spec
from strida.ops.pooling.attributes import Pooling
from strida.ops.pooling.operators import LOCAL_ARGMAX, with_local_argmax
from strida.tensor.dispatch import emit
from strida.tensor.tensor import Tensor
from strida.torch.operators.table import Unsupported, rule
from strida.torch.windows import layout_of, per_axis, sliding

aten = torch.ops.aten
Sizes = Sequence[int]
MAX_POOL_RANKS = {aten.max_pool2d_with_indices.default: 2, aten.max_pool3d_with_indices.default: 3}


def _maximum(
    rank: int,
    ndim: int,
    window: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Pooling:
    window, stride = per_axis(window, rank), per_axis(stride or window, rank)
    padding, dilation = per_axis(padding, rank), per_axis(dilation, rank)
    return sliding("max", layout_of(ndim, rank), window, stride, padding, dilation, ceil_mode)


def _average(
    rank: int,
    ndim: int,
    window: Sizes,
    stride: Sizes,
    padding: Sizes,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: int | None,
) -> Pooling:
    """With a divisor of its own it is a sum."""
    pooling = _maximum(rank, ndim, window, stride, padding, ceil_mode=ceil_mode)
    if divisor is not None:
        return pooling._replace(reducer="sum")
    return pooling._replace(reducer="avg", count_include_pad=counts_padding)


def _adaptive(reducer: str, ndim: int, sizes: Sizes) -> Pooling:
    return Pooling(reducer, AdaptiveConfig.of(sizes, layout_of(ndim, len(sizes))))


def _pooled(name: str, inputs: Sequence[Tensor], pooling: Pooling) -> Any:
    if not dtypes.is_float(inputs[-1].dtype) and not pooling.selects:
        raise Unsupported("it is a mean of integers")
    return emit(name, inputs, pooling)


def saves_local_argmax(node: fx.Node) -> bool:
    """Whether a forward node can give its gradient one byte for each window."""
    if node.target not in MAX_POOL_RANKS or len(node.all_input_nodes) > 1 or node.kwargs:
        return False
    ndim = node.args[0].meta["val"].ndim
    pooling = _maximum(MAX_POOL_RANKS[node.target], ndim, *node.args[1:])
    # The answer depends on the windows alone, so any shape that holds one will do.
    return with_local_argmax([Spec((2**10,) * ndim, dtypes.FLOAT32)], pooling).local_argmax


def max_pool(rank: int, x: Tensor, *options: Any, like: Sequence[Spec]) -> Any:
    pooling, is_local = _maximum(rank, x.ndim, *options), like[1].dtype == LOCAL_ARGMAX
    y, indices = _pooled(
        "max_pool", [x], pooling._replace(return_indices=True, local_argmax=is_local)
    )
    # Where the indices are dead code, a kernel without them is quicker.
    return y if is_local else _pooled("max_pool", [x], pooling), indices


def _max_gradient(
    name: str, dy: Tensor, x: Tensor, indices: Tensor | None, pooling: Pooling
) -> Any:
    """`saving.py` has replaced the indices, if they were those of x."""
    if indices is None:
        return _pooled(name, [x, dy], pooling)
    if indices.dtype != LOCAL_ARGMAX:
        raise Unsupported("its indices do not come from pooling its input")
    return _pooled(name, [indices, dy], pooling._replace(local_argmax=True, input_shape=x.shape))


def max_pool_backward(rank: int, dy: Tensor, x: Tensor, *rest: Any) -> Any:
    *options, indices = rest
    return _max_gradient("max_pool_grad", dy, x, indices, _maximum(rank, x.ndim, *options))


def avg_pool(rank: int, x: Tensor, *options: Any) -> Any:
    pooling, divisor = _average(rank, x.ndim, *options), options[-1]
    y = _pooled(f"{pooling.reducer}_pool", [x], pooling)
    return y if divisor is None else y / divisor


def avg_pool_backward(rank: int, dy: Tensor, x: Tensor, *options: Any) -> Any:
    pooling, divisor = _average(rank, x.ndim, *options), options[-1]
    dy = dy if divisor is None else dy / divisor
    return _pooled(f"{pooling.reducer}_pool_grad", [dy], pooling._replace(input_shape=x.shape))


@rule("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Tensor, sizes: Sizes) -> Any:
    pooling = _adaptive("max", x.ndim, sizes)
    indices = _pooled("adaptive_max_pool", [x], pooling._replace(return_indices=True))[1]
    return _pooled("adaptive_max_pool", [x], pooling), indices


def adaptive_max_pool_backward(rank: int, dy: Tensor, x: Tensor, indices: Tensor | None) -> Any:
    pooling = _adaptive("max", x.ndim, dy.shape[-rank:])
    return _max_gradient("adaptive_max_pool_grad", dy, x, indices, pooling)


@rule("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
def adaptive_avg_pool(x: Tensor, sizes: Sizes) -> Any:
    return _pooled("adaptive_avg_pool", [x], _adaptive("avg", x.ndim, sizes))


def adaptive_avg_pool_backward(rank: int, dy: Tensor, x: Tensor) -> Any:
    pooling = _adaptive("avg", x.ndim, dy.shape[-rank:])._replace(input_shape=x.shape)
    return _pooled("adaptive_avg_pool_grad", [dy], pooling)


BY_RANK: dict[str, Callable[..., Any]] = {
    "max_pool{}d_with_indices": max_pool,
    "max_pool{}d_with_indices_backward": max_pool_backward,
    "avg_pool{}d": avg_pool,
    "avg_pool{}d_backward": avg_pool_backward,
    "adaptive_max_pool{}d_backward": adaptive_max_pool_backward,
    "_adaptive_avg_pool{}d_backward": adaptive_avg_pool_backward,
}
for _name, _function in BY_RANK.items():
    for _rank in (2, 3):
        rule(_name.format(_rank))(functools.partial(_function, _rank))
