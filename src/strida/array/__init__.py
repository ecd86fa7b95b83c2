"""Tensors, and the one place where operators are applied to them."""
