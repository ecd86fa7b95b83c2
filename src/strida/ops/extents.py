"""The operator that makes an extent, or a number computed from extents, part of the data."""

import numpy as np

from strida.core import dtypes
from strida.core.dims import Dim, Real
from strida.core.dtypes import DType
from strida.core.errors import DTypeError
from strida.core.spec import Spec
from strida.ops.attributes import ExtentValue
from strida.ops.definition import define


def _infer(value: float, dtype: DType) -> Spec:
    if type(value) not in (int, float, Dim, Real):
        raise DTypeError(f"it takes a number, not {value!r}")
    return Spec((), dtypes.as_dtype(dtype))


define(
    "extent",
    "A number that follows from the shapes of a run",
    lambda value, dtype: np.array(value).astype(dtype),
    _infer,
    record=ExtentValue,
)
