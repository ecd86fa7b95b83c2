"""The classification losses. The classes lie along axis 1."""

import strida as sd
from strida import nn
from strida.core import shapes
from strida.functions.types import cast, floating
from strida.nn.activations import constant_where
from strida.nn.losses import checked_labels, counted_labels, require_labels_for, require_weights_for
from strida.onnx.operators.table import operator
from strida.tensor.tensor import Tensor


@operator("NegativeLogLikelihoodLoss")
def negative_log_likelihood(
    log_probabilities: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
) -> Tensor:
    shapes.one_of(reduction, ("none", "sum", "mean"), "reduction")
    require_labels_for(log_probabilities, labels)
    require_weights_for(log_probabilities, weights)
    is_counted = counted_labels(labels, ignore_index)
    labels = checked_labels(sd.where(is_counted, labels, 0), log_probabilities.shape[1])
    chosen = floating(sd.take_along_axis(log_probabilities, labels[:, None], axis=1)[:, 0])
    label_weights = cast(is_counted, chosen.dtype)
    label_weights = label_weights if weights is None else label_weights * sd.take(weights, labels)
    losses = sd.where(is_counted, -chosen, 0) * label_weights
    if reduction != "none":
        losses = losses.sum() / label_weights.sum() if reduction == "mean" else losses.sum()
    return cast(losses, log_probabilities.dtype)


@operator("SoftmaxCrossEntropyLoss")
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    *,
    ignore_index: int | None = None,
    reduction: str = "mean",
    outputs: int,
) -> tuple[Tensor, ...]:
    require_labels_for(logits, labels)
    # The logits of an ignored label are padding, and may hold anything.
    counted = constant_where(~counted_labels(labels, ignore_index)[:, None], floating(logits))
    loss = negative_log_likelihood(
        nn.log_softmax(counted, 1), labels, weights, ignore_index=ignore_index, reduction=reduction
    )
    loss = cast(loss, logits.dtype)
    return (loss,) if outputs == 1 else (loss, nn.log_softmax(logits, 1))
