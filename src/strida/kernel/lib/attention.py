"""What the attention kernels of all devices share."""

import math
from collections.abc import Sequence

from strida.core.spec import Strided
from strida.kernel.lang.values import Expr, where


def matrix_strides(arrays: Sequence[Strided], rank: int) -> dict[str, int]:
    """The sizes that give each array's strides along its last two axes."""
    return {
        f"{name} stride {number}": x.strides_in(rank)[axis]
        for name, axis in (("down", -2), ("inner", -1))
        for number, x in enumerate(arrays)
    }


def higher(a: Expr, b: Expr) -> Expr:
    """A NaN in `a` is passed over. It spoils the sum of the weights instead."""
    return where(a > b, a, b)


def as_shift(top: Expr) -> Expr:
    """What is subtracted from the scores. While all are masked, their weights must be zero."""
    return where(top == -math.inf, 0, top)
