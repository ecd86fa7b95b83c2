"""Tensors and their storage. `dispatch.py` says how an operator runs on them."""
