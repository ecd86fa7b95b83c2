"""The kernels of filters. `tiles.py` feeds a schedule with boxes whose borders are filled in."""
