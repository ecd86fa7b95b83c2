"""Pooling an array a block at a time."""
