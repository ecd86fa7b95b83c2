"""Losses."""

from strida.core import dtypes
from strida.core.errors import ArgumentError, ShapeError
from strida.functions.arithmetic import where
from strida.functions.creation import arange, ones_like
from strida.functions.indexing import take
from strida.functions.types import cast, floating
from strida.nn.activations import constant_where, log_softmax, rounded_like
from strida.nn.compiling import compiled
from strida.ops.attributes import UpperBound
from strida.tensor.dispatch import emit
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor


@compiled("logits", "labels", "weight")
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    weight: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The mean negative log-probability of the labels. The classes lie along axis 1.

    Labels that equal `ignore_index` are left out. `label_smoothing` is the share of each target
    that is spread over all the classes. With a `weight` for each class, the mean is weighted by
    those of the labels.
    """
    logits, labels = as_tensor(logits), as_tensor(labels)
    require_labels_for(logits, labels)
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, but got {label_smoothing}")
    labels, wide = labels.astype(dtypes.INT64), floating(logits)
    if ignore_index is None and weight is None:
        return rounded_like(_losses(wide, labels, None, label_smoothing).mean(), logits)
    weight = None if weight is None else cast(weight, wide.dtype)
    require_weights_for(logits, weight)
    is_counted = counted_labels(labels, ignore_index)
    # The logits of an ignored label are padding, and may hold anything.
    counted, labels = constant_where(~is_counted[:, None], wide), where(is_counted, labels, 0)
    losses = where(is_counted, _losses(counted, labels, weight, label_smoothing), 0)
    if weight is None:
        return rounded_like(losses.sum() / cast(is_counted.sum(), losses.dtype), logits)
    shares = take(weight, checked_labels(labels, logits.shape[1]))
    return rounded_like(losses.sum() / where(is_counted, shares, 0).sum(), logits)


def counted_labels(labels: Tensor, ignore_index: int | None) -> Tensor:
    """Whether each label takes part in the loss."""
    if ignore_index is None:
        return ones_like(labels, dtype=dtypes.BOOL)
    is_counted: Tensor = cast(labels, dtypes.INT64) != ignore_index
    return is_counted


def require_weights_for(logits: Tensor, weights: Tensor | None) -> None:
    if weights is not None and weights.shape != logits.shape[1:2]:
        raise ShapeError(
            f"there are {logits.shape[1]} classes, but weights of shape {weights.shape}"
        )


def require_labels_for(logits: Tensor, labels: Tensor) -> None:
    dtypes.require(labels.dtype, dtypes.SIGNED + dtypes.UNSIGNED, "labels")
    if logits.ndim < 2 or labels.shape != logits.shape[:1] + logits.shape[2:]:
        raise ShapeError(
            f"logits {logits.shape} need labels of that shape without axis 1, not {labels.shape}"
        )


def checked_labels(labels: Tensor, classes: int) -> Tensor:
    """The labels as int64. One that is out of range is refused, also by a compiled program."""
    checked: Tensor = emit(
        "check_labels", [cast(labels, dtypes.INT64).reshape(-1)], UpperBound(classes)
    )
    return checked.reshape(labels.shape)


def _losses(logits: Tensor, labels: Tensor, weight: Tensor | None, smoothing: float) -> Tensor:
    count, negative_logs = logits.shape[1], -log_softmax(logits, 1)
    classes = arange(count, device=logits._peer_device).reshape(count, *[1] * (logits.ndim - 2))
    if weight is not None:
        negative_logs = negative_logs * weight.reshape(classes.shape)
    losses = where(checked_labels(labels, count)[:, None] == classes, negative_logs, 0).sum(1)
    return losses * (1 - smoothing) + negative_logs.mean(1) * smoothing if smoothing else losses
