"""Convolution and its weights' gradient. `schedules.py` chooses among the kernels.

The gradient by the input needs none of its own, since the compiler writes it as convolutions.
"""
