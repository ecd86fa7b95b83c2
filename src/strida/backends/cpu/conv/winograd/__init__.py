"""3x3 convolution by Winograd's method, F(2x2, 3x3) or F(4x4, 3x3).

The results are cut into *squares* of 2x2 or 4x4 pixels. (The literature calls them tiles, which
here are the micro-kernel's.) A square's *patch* is the 4x4 or 6x6 pixels of x under it, and a
transformed patch has as many *points*.

- `forward.py` is the schedule, and `transforms.py` the mathematics.
- `squares.py` loads patches, and `outliers.py` finds those that the method would get wrong.
"""
