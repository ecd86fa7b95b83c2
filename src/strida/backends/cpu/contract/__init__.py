"""Kernels that sum products: matrix products and convolutions."""
