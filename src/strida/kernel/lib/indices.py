"""The index arithmetic of gathers and scatters, for any device.

Both pair each element of a *list* with the element of a *table* that the indices pick.
"""

from collections.abc import Sequence

from strida.core import shapes
from strida.core.spec import Shape, Strided
from strida.kernel.lang.types import INT64, UINT64, Type
from strida.kernel.lang.values import Expr, where
from strida.ops.attributes import IndexedAxes
from strida.ops.indexing import place_of_indices


def table_sizes(table: Strided, key: IndexedAxes) -> dict[str, int]:
    """The extent and the stride of each axis that is indexed."""
    sizes: dict[str, int] = {}
    for n, axis in enumerate(axis for axis, is_indexed in enumerate(key) if is_indexed):
        sizes |= {f"table extent {n}": table.shape[axis], f"table stride {n}": table.strides[axis]}
    return sizes


def moved_type(table: Strided, adds: bool) -> Type:
    """The type in which elements are moved. Unless they are added, just the width matters."""
    return Type.of(table.dtype) if adds else Type("uint", table.dtype.itemsize * 8)


def wrapped(index: Expr, extent: Expr) -> tuple[Expr, Expr]:
    """The index, counted from the end if it is negative, and whether it is out of range."""
    wide, extent = index.to(INT64), extent.to(INT64)
    if index.type.kind == "int":
        wide = where(wide < 0, wide + extent, wide)
    return wide, wide.to(UINT64) >= extent.to(UINT64)


def in_list_shape(
    table: Strided, indices: Sequence[Strided], key: IndexedAxes
) -> tuple[Strided, list[Strided]]:
    """The table and the indices of a gather, as arrays that broadcast to the list's shape.

    The table has stride 0 along the axes that come from the indices, and the indices along the
    rest.
    """
    whole = [axis for axis in range(len(table.shape)) if axis >= len(key) or not key[axis]]
    common, place = shapes.broadcast(*(index.shape for index in indices)), place_of_indices(key)

    def inserted(values: Shape, middle: Shape) -> Shape:
        own = [values[axis] for axis in whole]
        return (*own[:place], *middle, *own[place:])

    strides = inserted(table.strides, (0,) * len(common))
    after = len(whole) - place
    laid = [Strided(i.shape + (1,) * after, i.dtype, i.strides + (0,) * after) for i in indices]
    return Strided(inserted(table.shape, common), table.dtype, strides), laid
