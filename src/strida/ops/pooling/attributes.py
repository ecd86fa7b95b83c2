"""The attributes that the pooling operators and their gradients share."""

from typing import NamedTuple

import numpy as np

from strida.core import dtypes
from strida.core.dtypes import DType, Number
from strida.core.pool_config import AdaptiveConfig, PoolConfig, geometry_of
from strida.core.spec import Shape
from strida.core.window import Geometry

TIE_RULES = ("first", "all", "split")


class Pooling(NamedTuple):
    reducer: str  # max, min, avg, sum, lp, median or mode.
    config: PoolConfig | AdaptiveConfig
    nodata: Number | None = None
    return_indices: bool = False
    ties: str = "first"
    count_include_pad: bool = False
    p: float = 2.0
    # For a gradient that is not given x. Shapes cannot be worked back from dy: pooling 161
    # and 162 elements with window 3 and stride 2 both give 80.
    input_shape: Shape | None = None
    # Whether the indices are a *local argmax*: one byte that says which element of its window won
    # (for min pooling too), so that the gradient need not read x. An element's byte is its
    # row-major index modulo 256, in a plane whose rows are only as long as the window's.
    local_argmax: bool = False

    @property
    def selects(self) -> bool:
        """Whether each result is the window's largest or smallest element."""
        return self.reducer in ("max", "min")

    @property
    def sorts(self) -> bool:
        """Whether it needs the whole window at once, so that a reducer cannot compute it."""
        return self.reducer in ("median", "mode")

    @property
    def gradient_reads_x(self) -> bool:
        return not self.local_argmax and (
            self.reducer not in ("avg", "sum") or self.nodata is not None
        )

    def geometry(self, shape: Shape) -> Geometry:
        return geometry_of(self.config, shape)

    def nodata_in(self, dtype: DType) -> Number | None:
        return None if self.nodata is None else dtypes.held_as(self.nodata, dtype, "nodata")

    def avoids_nodata(self, dtype: DType) -> bool:
        """Whether it is a mean that could equal `nodata`, and must then be moved off it."""
        if self.reducer != "avg" or self.nodata is None or self.nodata != self.nodata:
            return False
        return not (dtype.kind == "u" and self.nodata == 0 and not self.count_include_pad)

    def result_type(self, dtype: DType) -> DType:
        if self.reducer == "lp" and not dtypes.is_float(dtype):
            return np.dtype("float64")
        if self.reducer == "sum" and not dtypes.is_float(dtype):
            return np.dtype("int64" if dtype.kind == "i" else "uint64")
        return dtype


def position_of_dy(inputs: int) -> int:
    """Where dy is among a gradient's inputs: (x or the local argmax, dy[, y]), or (dy,)."""
    return 1 if inputs > 1 else 0
