"""What both sorting schedules are given: the arrays, the geometry and the operator."""

from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling.reduction import IndexSpace
from strida.backends.cpu.pooling.views import ArrayView, WindowSpot
from strida.core.dtypes import Number
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr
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
