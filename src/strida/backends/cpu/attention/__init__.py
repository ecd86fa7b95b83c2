"""Fused attention, softmax(f(q @ k)) @ v, and its gradient. Neither stores the scores.

- `schedules.py` chooses between the two forward schedules.
- `head.py` has what they share: the rows of a head, and the online softmax.
- `blocks.py` is for prompts and pictures, and `few_queries.py` for decoding.
- `gradient.py` is the backward pass.
"""
