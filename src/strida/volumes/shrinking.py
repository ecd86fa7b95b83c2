"""Writes a smaller copy of any image, or a new pyramid of it, together with its labels."""

from collections.abc import Iterator
from concurrent.futures import Executor
from pathlib import Path
from typing import NamedTuple

from strida.chunked.jobs import Job
from strida.core.files import file_errors
from strida.volumes import jobs, resampling
from strida.volumes.description import Description, Fact
from strida.volumes.drafts import Destination
from strida.volumes.formats.draft import Draft
from strida.volumes.formats.outputs import OME_ZARR
from strida.volumes.formats.zarr import creation, ome, ome_writing
from strida.volumes.formats.zarr.arrays import ZarrArray
from strida.volumes.levels import Level, PyramidRequest, manifest_for
from strida.volumes.stores import Store
from strida.volumes.streaming import Progress, Transfer, run_transfer


class Runner(NamedTuple):
    executor: Executor
    progress: Progress

    def fill(self, job: Job, source: Store, sink: Store, title: str) -> int:
        """Returns the sink's tally."""
        if not job.results[0].size:
            return 0
        transfer = Transfer.of(job, [source], [sink])
        return run_transfer(self.executor, transfer, title, self.progress)[0]


def label_images(description: Description) -> dict[str, ome.Image]:
    """Those of an OME-Zarr input, by their names."""
    image: ome.Image | None = description.private.get("ome-zarr")
    if image is None:
        return {}
    with file_errors("read the labels of", image.path):
        names = ome.listed_labels(image.path / "labels")
        return dict(zip(names, image.label_images(), strict=True))


def for_output(source: Store, result: Description, destination: Destination) -> Description:
    """With the hints that let a writer suit the input's memory order and chunks."""
    if label_images(source.description) and not destination.labels:
        result = result.but(dropped=result.dropped | {Fact.LABELS})
    return result.but(private={"order": source.order, **result.private})


def write_labels(source: Store, draft: Draft, factors: tuple[int, ...], runner: Runner) -> None:
    """The modes of an OME-Zarr input's label images go into the draft of its result."""
    if not (images := label_images(source.description)):
        return
    zarr_format = 3 if ome.Group(draft.path).is_version_3 else 2
    ome_writing.create_group(draft.path / "labels", zarr_format, {"labels": list(images)})
    # By the names in the file, which the labels share, since a layout may have renamed an axis.
    names = source.description.private["ome-zarr"].names
    axes = dict(zip(names, source.description.axes, strict=False))
    named = dict(zip(names, factors, strict=False))
    for name, image in images.items():
        with file_errors("read", image.path):
            labels = image.level(0).watched()
        pairs = [(axis, axes.get(axis.name, axis)) for axis in labels.description.axes]
        renamed = tuple(old if old.role == new.role else new for old, new in pairs)
        labels.description = labels.description.but(axes=renamed)
        described = labels.description.but(nodata=None)
        own = tuple(named.get(axis, 1) for axis in image.names)
        job = resampling.downsampling_job(labels.spec, described, "mode", own)
        job = job if max(own) > 1 else jobs.copy_job(labels.spec)
        result = resampling.of_result(labels.description, job, "mode")
        result = result.but(private={**result.private, "zarr_format": zarr_format})
        for inner in reversed(Path(name).parents[:-1]):
            if not (draft.path / "labels" / inner).exists():
                ome_writing.create_group(draft.path / "labels" / inner, zarr_format, {})
        sink = OME_ZARR.create(draft.path / "labels" / name, job.results[0], result).sink
        sink.call(draft.sink.name)
        sink.check_complete(runner.fill(job, labels, sink, f"Labels {name}"))
        labels.check_unchanged()


def write_levels(
    draft: Draft, request: PyramidRequest, runner: Runner
) -> Iterator[tuple[str, Level]]:
    """Add levels to each image of an OME-Zarr draft. Yields them with their paths from its root."""
    is_series = ome.Group(draft.path).is_series
    names = sorted((x.name for x in draft.path.iterdir() if x.name.isdecimal()), key=int)
    for folder in map(Path, names) if is_series else [Path()]:
        root = draft.path / folder
        manifest = manifest_for(ome.Image(root), request)
        for level in manifest.levels:
            source = ZarrArray(root / level.source)
            with draft.sink.writing():
                sink = creation.create_level(
                    root / level.path, source, level.job.shape, level.description
                )
            sink.name = source.name = draft.sink.name
            sink.check_complete(runner.fill(level.job, source, sink, f"Level {level.path}"))
            yield (folder / level.path).as_posix(), level
        with draft.sink.writing():
            for name, document in manifest.documents.items():
                ome.write_json(root / name, document)
