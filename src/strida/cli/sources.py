"""Makes an input ready for a reduction, as the options and the result's format ask."""

from pathlib import Path
from typing import Any, NamedTuple

from strida.volumes import drafts, resampling, shrinking
from strida.volumes.description import Fact
from strida.volumes.drafts import Destination
from strida.volumes.formats.outputs import OME_ZARR
from strida.volumes.levels import OWN
from strida.volumes.stores import Store


class Prepared(NamedTuple):
    image: Store
    reducer: str
    facts: set[Fact]  # Those that the file itself has.


def prepared(image: Store, nodata: Any, reducer: str | None, destination: Destination) -> Prepared:
    facts = image.description.facts
    if nodata != OWN:
        resampling.with_nodata(image, nodata)
    reducer = reducer or resampling.usual_reducer(image)
    return Prepared(resampling.prepared(image, reducer, destination.format), reducer, facts)


def with_labels(destination: Destination, image: Store, source: Path) -> Destination:
    """Checked, for a result that has the input's label images if its format can."""
    if destination.format is OME_ZARR:
        labels = frozenset(shrinking.label_images(image.description))
        destination = destination._replace(labels=labels)
    drafts.check([destination], source)
    return destination
