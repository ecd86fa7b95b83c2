"""Devices, and the kernels that each of them runs."""
