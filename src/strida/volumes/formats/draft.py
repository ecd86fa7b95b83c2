"""What each format's writer gives: the place for a result's elements, and what is left to do."""

from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from strida.core.shapes import inverse_order
from strida.core.spec import Spec
from strida.volumes import views
from strida.volumes.description import Description, Fact
from strida.volumes.stores import Store


class Draft(NamedTuple):
    path: Path  # The file or the folder that is to take the result's name.
    sink: Store  # It takes the elements in the order of the result's own axes.
    description: Description  # With its axes in the file's order.
    kept: Collection[Fact] = ()
    finish: Callable[[], object] | None = None  # To be called once the sink is full.
    order: Sequence[int] | None = None  # The result's axes in the file's order, if that differs.


Create = Callable[[Path, Spec, Description], Draft]


def in_order(
    create: Create, ranked: Sequence[str], path: Path, spec: Spec, description: Description
) -> Draft:
    """For a format that wants the axes in a certain order of their roles."""
    order = tuple(description.order_by(ranked))
    stored = Spec(tuple(spec.shape[n] for n in order), spec.dtype)
    draft = create(path, stored, description.permuted(order))
    return draft._replace(sink=views.rearranged(draft.sink, inverse_order(order)), order=order)
