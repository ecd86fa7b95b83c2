"""Normalisation layers."""

import math
from collections.abc import Sequence

import numpy as np

import strida as sd
from strida import nn
from strida.core import shapes
from strida.core.onnx_types import CODES, dtype_of
from strida.functions.arithmetic import root
from strida.functions.types import cast, floating
from strida.nn.statistics import moments, p_norm
from strida.onnx.operators.softmax import axes_from
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, concrete_if_known, on_host
from strida.tensor.symbolic import any_symbolic
from strida.tensor.tensor import Tensor

LARGEST_FOLDED_MEAN = 32  # In standard deviations. It cancels at most five bits.


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> tuple[Tensor, ...]:
    """With `spatial=0`, each element of a sample may have statistics of its own."""
    if not spatial and scale.ndim > 1:
        flat = [x.reshape(x.shape[0], -1), *(each.reshape(-1) for each in (scale, bias, mean, var))]
        return (batch_norm(*flat, epsilon=epsilon)[0].reshape(x.shape),)
    if not training_mode:
        return (_by_running_statistics(x, scale, bias, mean, var, epsilon),)
    statistics = moments(floating(x), shapes.other_axes([1], x.ndim))
    factor = statistics.inverse_std(epsilon) * along(scale, 1, x.ndim)
    return (
        cast(statistics.centred_times(factor) + along(bias, 1, x.ndim), x.dtype),
        cast(mean * momentum + statistics.mean.reshape(-1) * (1 - momentum), mean.dtype),
        cast(var * momentum + statistics.variance.reshape(-1) * (1 - momentum), var.dtype),
    )


def _by_running_statistics(
    x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, var: Tensor, epsilon: float
) -> Tensor:
    """Inference. A mean known to be small is folded into the bias, which saves a subtraction."""
    axis = min(x.ndim - 1, 1)
    fits = all(each.shape == (x.shape[axis],) for each in (scale, bias, mean, var))
    if not (fits and _is_small(concrete_if_known(mean), concrete_if_known(var), epsilon)):
        return nn.batch_norm(x, mean, var, scale, bias, eps=epsilon, axis=axis)[0]
    wide = floating(x)
    scale, bias, mean, var = (
        along(cast(each, wide.dtype), axis, x.ndim) for each in (scale, bias, mean, var)
    )
    factor = 1 / sd.sqrt(var + epsilon) * scale
    return cast(wide * factor + (bias - mean * factor), x.dtype)


def _is_small(mean: Tensor, var: Tensor, epsilon: float) -> bool:
    if any_symbolic([mean, var]):
        return False
    deviation = np.sqrt(on_host(var).astype(float) + epsilon)
    return bool((abs(on_host(mean).astype(float)) <= LARGEST_FOLDED_MEAN * deviation).all())


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return nn.instance_norm(x, scale, bias, eps=epsilon)


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = CODES["float"],
    outputs: int,
) -> tuple[Tensor, ...]:
    y = nn.layer_norm(x, scale, bias, axis=axes_from(x, axis), eps=epsilon)
    if outputs == 1:
        return (y,)
    statistics, stashed = moments(floating(x), axes_from(x, axis)), dtype_of(stash_type)
    return y, cast(statistics.mean, stashed), cast(statistics.inverse_std(epsilon), stashed)


@operator("GroupNormalization")
def group_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = CODES["float"],
    opset: int,
) -> Tensor:
    """Before opset 21, the scale and the bias have an entry for each group, not each channel."""
    if opset < 21 and num_groups > 0:
        scale, bias = (sd.repeat(each, x.shape[1] // num_groups) for each in (scale, bias))
    return nn.group_norm(x, num_groups, scale, bias, eps=epsilon)


@operator("RMSNormalization")
def rms_norm(
    x: Tensor,
    scale: Tensor,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = CODES["float"],
) -> Tensor:
    wide = cast(x, np.promote_types(floating(x).dtype, floating(scale).dtype))
    return cast(nn.rms_norm(wide, scale, axis=axes_from(x, axis), eps=epsilon), scale.dtype)


@operator("MeanVarianceNormalization")
def mean_variance_norm(
    x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Tensor:
    """Here epsilon is added after the root."""
    statistics = moments(floating(x), shapes.as_axes(axes or None, x.ndim))
    factor = statistics.unit / (root(statistics.scaled_variance) + epsilon * statistics.unit)
    return cast(statistics.centred_times(factor), x.dtype)


@operator("LpNormalization")
def lp_normalise(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    """A vector of zeros stays so, and has no gradient."""
    shapes.one_of(p, (1, 2), "p")
    wide = floating(x)
    norm = p_norm(wide, axis, p)
    return cast(wide / sd.where(norm == 0, math.inf, norm), x.dtype)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    rows = floating(x).reshape(*x.shape[:2], math.prod(x.shape[2:]))
    padding = [((size - 1) // 2, size // 2)]
    norms = sd.lp_pool(rows, size, stride=1, padding=padding, layout="NLC").reshape(x.shape)
    # The bias is negligible if the norm's square could overflow. `hypot` takes twice as long.
    norms = norms * math.sqrt(alpha / size)
    deviation = sd.where(norms > 1e18, norms, sd.sqrt(norms * norms + bias))
    # Both are much quicker than a general power.
    if beta == 0.75:
        return cast(x / deviation / sd.sqrt(deviation), x.dtype)
    return cast(x * sd.exp(sd.log(deviation) * (-2 * beta)), x.dtype)
