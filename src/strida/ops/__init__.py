"""What each operator means: its shape rule, NumPy reference and gradient rule."""

from collections.abc import Callable
from typing import Any

# Importing a family registers it.
from strida.ops import (  # noqa: F401
    arranging,
    attention,
    convolution,
    dot_product_attention,
    elementwise,
    extents,
    filtering,
    fourier,
    indexing,
    labels,
    linalg,
    products,
    quantised,
    reductions,
    searching,
    softmax,
    views,
)
from strida.ops.pooling import operators as pooling  # noqa: F401
from strida.ops.pooling import unpool  # noqa: F401
from strida.ops.registry import Operator, get, names

__all__ = ["Operator", "get", "names", "register"]

# It returns a function on tensors, so it is in transforms/custom.py, and `strida` puts it here.
register: Callable[..., Callable[..., Any]]
