"""Kernels that visit each position of a shape once: maps, folds and gathers."""
