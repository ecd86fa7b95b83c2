"""Kernels that visit each position of a shape once: maps, reductions and gathers."""
