"""Losses."""

from strida.core import dtypes
from strida.core.errors import ArgumentError, ShapeError
from strida.functions.arithmetic import where
from strida.functions.creation import arange
from strida.functions.types import cast, floating
from strida.nn.activations import constant_where, log_softmax, rounded_like
from strida.nn.compiling import compiled
from strida.ops.attributes import UpperBound
from strida.tensor.dispatch import emit
from strida.tensor.tensor import ArrayLike, Tensor, as_tensor


@compiled("logits", "labels")
def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The mean negative log-probability of the labels. The classes lie along axis 1.

    Labels that equal `ignore_index` are left out. `label_smoothing` is the share of each target
    that is spread over all the classes.
    """
    logits, labels = as_tensor(logits), as_tensor(labels)
    require_labels_for(logits, labels)
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, but got {label_smoothing}")
    labels, wide = labels.astype(dtypes.INT64), floating(logits)
    if ignore_index is None:
        return rounded_like(_losses(wide, labels, label_smoothing).mean(), logits)
    is_counted = labels != ignore_index
    # The logits of an ignored label are padding, and may hold anything.
    counted = constant_where(~is_counted[:, None], wide)
    losses = _losses(counted, where(is_counted, labels, 0), label_smoothing)
    return rounded_like(
        where(is_counted, losses, 0).sum() / cast(is_counted.sum(), losses.dtype), logits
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


def _losses(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    count, negative_logs = logits.shape[1], -log_softmax(logits, 1)
    classes = arange(count, device=logits._peer_device).reshape(count, *[1] * (logits.ndim - 2))
    losses = where(checked_labels(labels, count)[:, None] == classes, negative_logs, 0).sum(1)
    return losses * (1 - smoothing) + negative_logs.mean(1) * smoothing if smoothing else losses
