"""strida's pooling inside PyTorch networks."""

from strida.torch.layers import accelerate

__all__ = ["accelerate"]
