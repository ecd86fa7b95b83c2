"""Tensors, the functions on them, and the two places where operators are applied.

`eager.py` runs the operators that NumPy has, and `dispatch.py` those with generated kernels.
"""
