"""Convolution. All but the depthwise schedules run on the micro-kernel in `gemm/`.

- `schedules.py` chooses among `direct.py`, `winograd/` and `depthwise.py`.
- `layer.py` describes a convolution to them, and `origins.py` finds each pixel's window.
- `packing.py` packs the weights, and `workspace.py` copies x if its layout does not suit.
- `weight_gradient/` has the same three schedules for dw. The gradient by x is a convolution.
"""
