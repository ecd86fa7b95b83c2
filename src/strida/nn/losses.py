"""Losses."""

from typing import Any

from strida.array.arithmetic import where
from strida.array.creation import arange
from strida.array.dispatch import emit
from strida.array.tensor import Tensor
from strida.array.types import cast, floating
from strida.core import dtypes
from strida.core.errors import ArgumentError, ShapeError
from strida.nn.activations import log_softmax, rounded_like
from strida.nn.compiling import compiled


@compiled("logits", "labels")
def cross_entropy(
    logits: Any, labels: Any, *, ignore_index: int | None = None, label_smoothing: float = 0.0
) -> Tensor:
    """The mean negative log-probability of the labels. The classes lie along axis 1.

    Labels that equal `ignore_index` are left out. `label_smoothing` is the share of each target
    that is spread over all the classes.
    """
    dtypes.require(labels.dtype, dtypes.SIGNED + dtypes.UNSIGNED, "labels")
    if logits.ndim < 2 or labels.shape != logits.shape[:1] + logits.shape[2:]:
        raise ShapeError(
            f"logits {logits.shape} need labels of that shape without axis 1, not {labels.shape}"
        )
    if not 0 <= label_smoothing <= 1:
        raise ArgumentError(f"label_smoothing must be from 0 to 1, but got {label_smoothing}")
    labels = labels.astype(dtypes.INT64)
    if ignore_index is None:
        return _losses(logits, labels, label_smoothing).mean()
    is_counted = labels != ignore_index
    losses = floating(_losses(logits, where(is_counted, labels, 0), label_smoothing))
    return rounded_like(
        where(is_counted, losses, 0).sum() / cast(is_counted.sum(), losses.dtype), logits
    )


def _losses(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    count, surprise = logits.shape[1], -log_softmax(logits, 1)
    classes = arange(count, device=logits._peer_device).reshape(count, *[1] * (logits.ndim - 2))
    checked = emit("check_labels", [labels.reshape(-1)], (count,)).reshape(labels.shape)
    losses = where(checked[:, None] == classes, surprise, 0).sum(1)
    return losses * (1 - smoothing) + surprise.mean(1) * smoothing if smoothing else losses
