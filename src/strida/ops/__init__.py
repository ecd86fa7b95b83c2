"""What each operator means: its shape rule, NumPy reference and gradient rule."""

from strida.ops import pooling, unpool  # noqa: F401  (Importing a family registers it.)
from strida.ops.registry import Operator, get, names

__all__ = ["Operator", "get", "names"]
