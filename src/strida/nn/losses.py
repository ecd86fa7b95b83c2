"""Losses."""

from typing import Any

from strida.array.arithmetic import where
from strida.array.creation import arange
from strida.array.dispatch import emit
from strida.array.tensor import Tensor
from strida.core import dtypes
from strida.core.errors import ShapeError
from strida.nn.activations import log_softmax
from strida.nn.compiling import compiled


@compiled("logits", "labels")
def cross_entropy(logits: Any, labels: Any) -> Tensor:
    """The mean negative log-probability of the labels. The classes lie along axis 1."""
    dtypes.require(labels.dtype, dtypes.SIGNED + dtypes.UNSIGNED, "labels")
    if logits.ndim < 2 or labels.shape != logits.shape[:1] + logits.shape[2:]:
        raise ShapeError(
            f"logits {logits.shape} need labels of that shape without axis 1, not {labels.shape}"
        )
    count = logits.shape[1]
    classes = arange(count, device=logits._peer_device)
    flat = labels.astype(dtypes.INT64).reshape(-1)
    checked = emit("check_labels", [flat], (count,)).reshape(labels.shape)
    is_label = checked[:, None] == classes.reshape(count, *[1] * (logits.ndim - 2))
    return where(is_label, -log_softmax(logits, 1), 0).sum(1).mean()
