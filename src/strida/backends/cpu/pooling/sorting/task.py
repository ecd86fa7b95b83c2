"""What the sorting kernels share: their arrays, their geometry and the operator."""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.index_space import IndexSpace
from strida.backends.cpu.pooling.views import Access, ArrayView, ViewConfig, WindowSpot
from strida.core.dtypes import Number
from strida.core.spec import Strided
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.window.nest import WindowNest
from strida.kernel.lib.window.single import Load


class Sorting(NamedTuple):
    target: Target
    space: IndexSpace
    x: ArrayView
    y: ArrayView
    reducer: str
    nodata: Number | Expr | None

    @property
    def element_type(self) -> Type:
        return self.x.config.element_type.computed


def loader(view: ArrayView) -> Load:
    return lambda element: (
        view.pointer(WindowSpot(element, Lanes(1))).load().to(view.config.element_type.computed)
    )


def view_configs(
    nest: WindowNest, arrays: Sequence[Strided], steps: Sequence[int], slides: bool = False
) -> tuple[tuple[ViewConfig, ...], dict[str, int]]:
    """How a kernel accesses each array, and the run-time sizes of the nest and the arrays."""
    accesses = list(map(Access, map(str, range(len(arrays))), arrays, nest.strides, steps))
    sizes, traffic = nest.sizes(), sum(array.spec.nbytes for array in arrays)
    for access in accesses:
        sizes |= access.sizes()
    return tuple(access.config(traffic, is_left_to_hardware=slides) for access in accesses), sizes
