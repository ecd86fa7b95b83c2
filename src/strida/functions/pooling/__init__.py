"""Pooling as users call it."""
