"""The ATen operators that strida computes. Each module adds the rules of one family."""

from strida.torch.operators import (  # noqa: F401
    activations,
    arranging,
    attention,
    creation,
    elementwise,
    indexing,
    normalisation,
    pooling,
    products,
    reductions,
    restriding,
    transformers,
)
from strida.torch.operators.table import RULES

__all__ = ["RULES"]
