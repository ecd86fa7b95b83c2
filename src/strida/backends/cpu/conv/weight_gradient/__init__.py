"""The gradient of convolution by its weights. A layer's arrays are x, dw and dy.

- `schedules.py` chooses among `direct.py`, `winograd.py` and `depthwise.py`.
- `blocks.py` divides dw among the chunks of the first two.
- `cancellation.py` finds the taps that Winograd's method gets wrong, and `repair.py` redoes them.
"""
