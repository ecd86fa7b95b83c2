"""strida inside PyTorch: a back end for `torch.compile`, and faster pooling layers.

`backend.py` is the back end's entry point, and says how its other modules fit together.
"""

from strida.torch.layers import accelerate
from strida.torch.reporting import fallbacks

__all__ = ["accelerate", "fallbacks"]
