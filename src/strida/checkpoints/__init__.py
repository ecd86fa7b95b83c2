"""Saving and loading nested weights and optimiser state."""

from strida.checkpoints.format import load_checkpoint, save_checkpoint

__all__ = ["load_checkpoint", "save_checkpoint"]
