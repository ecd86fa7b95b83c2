"""The index arithmetic of gathers and scatters, for any device.

Both pair each element of a *list* with the element of a *table* that the indices pick.
"""

from strida.core.spec import Strided
from strida.kernel.lang.types import INT64, UINT64, Type
from strida.kernel.lang.values import Expr, where
from strida.ops.indexing import Key


def table_sizes(table: Strided, key: Key) -> dict[str, int]:
    """The extent and the stride of each axis that is indexed."""
    sizes: dict[str, int] = {}
    for n, axis in enumerate(axis for axis, is_indexed in enumerate(key) if is_indexed):
        sizes |= {f"table extent {n}": table.shape[axis], f"table stride {n}": table.strides[axis]}
    return sizes


def moved_type(table: Strided, adds: bool) -> Type:
    """The type in which elements are moved. A gather only copies, so just the width matters."""
    return Type.of(table.dtype) if adds else Type("uint", table.dtype.itemsize * 8)


def wrapped(index: Expr, extent: Expr) -> tuple[Expr, Expr]:
    """The index, counted from the end if it is negative, and whether it is out of range."""
    wide, extent = index.to(INT64), extent.to(INT64)
    if index.type.kind == "int":
        wide = where(wide < 0, wide + extent, wide)
    return wide, wide.to(UINT64) >= extent.to(UINT64)
