"""Plans the levels that are added to an OME-Zarr image and to its labels."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from strida.chunked.jobs import Job
from strida.core.dtypes import Number
from strida.core.errors import ArgumentError
from strida.core.files import FileError
from strida.core.rounding import ceil_div
from strida.core.spec import Shape, Spec
from strida.volumes import resampling
from strida.volumes.description import Colour, Description
from strida.volumes.factors import DEFAULT_FACTOR, Factors, by_axis
from strida.volumes.formats.zarr.ome import Image, transform_of

MOST_LEVELS = 64
OWN = "own"  # In place of a missing value: the one that the file declares.


class Level(NamedTuple):
    """Its paths start from the image."""

    image: str  # "." or that of a label image.
    path: str
    source: str
    factors: Shape
    reducer: str
    job: Job
    description: Description


class PyramidRequest(NamedTuple):
    levels: int | None = None  # By default, until one chunk holds a level.
    factors: Factors = DEFAULT_FACTOR
    nodata: Number | str | None = OWN
    reducer: str | None = None
    colour: Colour | None = None  # Of a new image's input. OME-Zarr can only hint at an alpha.


class Manifest(NamedTuple):
    """What a run adds to the image."""

    levels: list[Level]
    documents: dict[str, object]  # The new content of each metadata file.

    def summary(self) -> str:
        """All that two runs must share for one to go on from the other."""
        levels = [
            (x.path, x.job.shape, x.factors, x.reducer, repr(x.description.nodata))
            for x in self.levels
        ]
        return json.dumps([levels, self.documents], sort_keys=True)


class _Shrink(NamedTuple):
    """How one level of the image comes from the one before. It is all by the axes' names."""

    factors: Mapping[str, float]
    before: Mapping[str, int]
    after: Mapping[str, int]

    @classmethod
    def of(cls, names: Sequence[str], *by_axis: Sequence[Any]) -> "_Shrink":
        return cls(*(dict(zip(names, each, strict=True)) for each in by_axis))


def check_count(levels: int | None) -> None:
    if levels is not None and not 1 <= levels <= MOST_LEVELS:
        raise ArgumentError(f"--levels must be from 1 to {MOST_LEVELS}, not {levels}")


def manifest_for(image: Image, request: PyramidRequest) -> Manifest:
    check_count(request.levels)
    new, labels = _new_shrinks(image, request), image.label_images()
    count = len(image.datasets)
    first = min((len(each.datasets) for each in labels), default=count)
    shrinks = {n: _existing_shrink(image, n) for n in range(first, count)}
    shrinks |= dict(enumerate(new, count))
    levels, documents = list[Level](), {}
    for each in (image, *labels):
        own = [shrink for n, shrink in shrinks.items() if n >= len(each.datasets)]
        asked = request if each is image else PyramidRequest(nodata=None, reducer="mode")
        levels += _levels_of(each, each.path.relative_to(image.path), own, asked)
        documents[each.file.relative_to(image.path).as_posix()] = each.document
    return Manifest(levels, documents)


def _new_shrinks(image: Image, request: PyramidRequest) -> list[_Shrink]:
    last = image.level(-1)
    factors, shape, shrinks = by_axis(request.factors, last.description), last.shape, []
    if max(factors) == 1:
        raise ArgumentError("no axis would shrink; give --factors with one above 1")
    for count in itertools.count():
        sizes = zip(shape, last.chunks, factors, strict=True)
        is_one_chunk = all(size <= chunk or factor == 1 for size, chunk, factor in sizes)
        if count == request.levels or (request.levels is None and is_one_chunk):
            break
        before, shape = shape, tuple(map(ceil_div, shape, factors))
        shrinks.append(_Shrink.of(image.names, factors, before, shape))
    return shrinks


def _existing_shrink(image: Image, number: int) -> _Shrink:
    before, after = (image.level(n).shape for n in (number - 1, number))
    old, new = (transform_of(image.datasets[n], len(before))[0] for n in (number - 1, number))
    factors = [b / a for a, b in zip(old, new, strict=True)]
    return _Shrink.of(image.names, factors, before, after)


def _along(name: str, size: int, shrink: _Shrink) -> tuple[int, int]:
    """The factor and the new size of an axis. Another program may have dropped a last block."""
    if size <= 1 or name not in shrink.factors:  # It cannot shrink, so its scale must not grow.
        return 1, size
    ratio, before, after = shrink.factors[name], shrink.before[name], shrink.after[name]
    nearest = sorted({max(int(ratio), 1), int(ratio) + 1}, key=lambda factor: abs(factor - ratio))
    for factor in nearest:
        if before // factor <= after <= ceil_div(before, factor):
            return factor, after if size == before else ceil_div(size, factor)
    raise FileError(
        f"its labels cannot follow its level of {after} along {name}, "
        f"which no whole factor makes from {before}"
    )


def _levels_of(
    image: Image, folder: Path, shrinks: Sequence[_Shrink], request: PyramidRequest
) -> Iterator[Level]:
    last, source = image.level(-1), image.datasets[-1]["path"]
    if not isinstance(request.nodata, str):
        resampling.with_nodata(last, request.nodata)
    spec, description = last.spec, last.description
    description = description.but(colour=request.colour or description.colour)
    reducer = request.reducer or resampling.usual_reducer(last)
    for shrink in shrinks:
        axes = zip(image.names, spec.shape, strict=True)
        factors, shape = zip(*(_along(name, size, shrink) for name, size in axes), strict=True)
        job = resampling.downsampling_job(spec, description, reducer, factors, shape)
        spec, path = Spec(shape, spec.dtype), image.add_level(factors)
        description = resampling.on_grid(description, resampling.steps_of(job))
        new, old = (folder / path).as_posix(), (folder / source).as_posix()
        yield Level(folder.as_posix(), new, old, factors, reducer, job, description)
        source = path
