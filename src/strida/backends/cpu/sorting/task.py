"""What both schedules are given."""

from typing import NamedTuple

from strida.backends.cpu.target import Target
from strida.backends.cpu.vectors import Lanes
from strida.backends.cpu.window.fold import Space
from strida.backends.cpu.window.views import ArrayView, Spot
from strida.core.dtypes import Number
from strida.kernel.types import Type
from strida.kernel.values import Value
from strida.kernel.window.single import Load


class Sorting(NamedTuple):
    target: Target
    space: Space
    x: ArrayView
    y: ArrayView
    reducer: str
    nodata: Number | Value | None

    @property
    def element(self) -> Type:
        return self.x.form.element.computed


def loader(view: ArrayView) -> Load:
    return lambda cell: view.pointer(Spot(cell, Lanes(1))).load().to(view.form.element.computed)
