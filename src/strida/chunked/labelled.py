"""xarray's arrays, which are handled without importing it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from strida.core.errors import ShapeError
from strida.core.pool_config import per_axis, sizes
from strida.core.spec import Shape


def is_labelled(value: object) -> bool:
    """Whether it is a `DataArray`."""
    return all(hasattr(type(value), name) for name in ("dims", "coords", "data"))


def by_axis(x: Any, factors: Any) -> Shape:
    """An axis that a dict leaves out keeps its size."""
    if isinstance(factors, Mapping):
        if unknown := [name for name in factors if name not in x.dims]:
            raise ShapeError(f"factors names {unknown}, but the array's axes are {list(x.dims)}")
        factors = [factors.get(name, 1) for name in x.dims]
    return per_axis(sizes(factors, "factors"), x.ndim, "factors")


def coarsened(x: Any, data: Any, factors: Shape) -> Any:
    """`data` with x's names. A coordinate is the mean of its block's, or else the block's first."""
    named = dict(zip(x.dims, factors, strict=True))
    kept = {name: slice(0, n * f) for name, n, f in zip(x.dims, data.shape, factors, strict=True)}
    coordinates = {}
    for name, coordinate in x.isel(kept).coords.items():
        variable = coordinate.variable
        if own := {axis: named[axis] for axis in variable.dims if named[axis] > 1}:
            if variable.dtype.kind in "iufmM":
                variable = variable.coarsen(own, "mean", boundary="pad", keep_attrs=True)
            else:
                variable = variable.isel({axis: np.s_[::f] for axis, f in own.items()})
        coordinates[name] = variable
    return type(x)(data, coords=coordinates, dims=x.dims, name=x.name, attrs=x.attrs)
