"""What each operator means: its shape rule, NumPy reference and gradient rule."""

# Importing a family registers it.
from strida.ops import (  # noqa: F401
    arranging,
    elementwise,
    fourier,
    indexing,
    linalg,
    pooling,
    products,
    reductions,
    searching,
    unpool,
    views,
)
from strida.ops.registry import Operator, get, names

__all__ = ["Operator", "get", "names"]
