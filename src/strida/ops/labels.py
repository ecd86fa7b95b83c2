"""The checks that labels and lengths lie in range, which a compiled program makes as it runs."""

from strida.core import dtypes
from strida.core.dtypes import Array
from strida.core.errors import BoundsError, ShapeError
from strida.core.spec import Spec
from strida.ops.attributes import UpperBound
from strida.ops.definition import define


def _checked(labels: Array, classes: int, subject: str = "") -> Array:
    _infer(Spec(labels.shape, labels.dtype), classes)
    if (wrong := labels[(labels < 0) | (labels >= classes)]).size:
        raise BoundsError(
            f"{subject or 'label'} {wrong[0]} is out of range: the logits have {classes} classes, "
            f"numbered 0 to {classes - 1}"
        )
    return labels.copy()


def _checked_lengths(lengths: Array, bound: int, subject: str = "") -> Array:
    _infer(Spec(lengths.shape, lengths.dtype), bound)
    if (wrong := lengths[(lengths < 0) | (lengths >= bound)]).size:
        subject = subject or "a sequence's length"
        raise BoundsError(f"{subject} is {wrong[0]}, but must be from 0 to {bound - 1}")
    return lengths.copy()


def _infer(labels: Spec, classes: int, subject: str = "") -> Spec:
    dtypes.require(labels.dtype, ("int64",), "labels")
    if labels.ndim != 1:
        raise ShapeError(f"the labels must have one axis, not the shape {labels.shape}")
    return labels


define("check_labels", "Class labels, refused if out of range", _checked, _infer, record=UpperBound)
define(
    "check_lengths",
    "Lengths or positions, refused if negative or not under a bound",
    _checked_lengths,
    _infer,
    record=UpperBound,
)
