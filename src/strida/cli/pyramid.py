"""`strida pyramid`: write any image as an OME-Zarr pyramid, or add levels to one."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from strida.cli import layouts, results, sources, values
from strida.cli.listings import print_line
from strida.cli.progress import show_tasks
from strida.core.errors import ArgumentError
from strida.core.files import file_errors
from strida.volumes import drafts, jobs, resampling, shrinking
from strida.volumes.description import POSITIONS
from strida.volumes.drafts import Destination
from strida.volumes.factors import by_axis
from strida.volumes.formats import inputs, outputs
from strida.volumes.formats.zarr import ome
from strida.volumes.levels import OWN, PyramidRequest, check_count
from strida.volumes.pyramid import add_levels
from strida.volumes.stores import Store
from strida.volumes.streaming import workers

EXAMPLES = """Examples:

strida pyramid stack.ome.tif -o stack.ome.zarr

strida pyramid slices/ -o scan.ome.zarr --levels 4 --factors z=1,y=2,x=2

strida pyramid image.ome.zarr --levels 2"""


class Version(StrEnum):
    ZARR_2 = "0.4"
    ZARR_3 = "0.5"


def pyramid(
    source: values.Source,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A new .ome.zarr. Without it, IN gets the levels."),
    ] = None,
    levels: Annotated[
        int | None,
        typer.Option(metavar="N", help="How many to add. Default: until one chunk holds a level."),
    ] = None,
    factors: Annotated[object, values.FACTORS] = "2",
    method: values.MethodOption = None,
    layout: values.Layout = None,
    nodata: values.Nodata = OWN,
    ome_version: Annotated[
        Version | None, typer.Option(help="Of OUT. Default: that of IN, or 0.5.")
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on adding levels to IN after a stop.")
    ] = False,
    scheduler: values.Scheduler = None,
) -> None:
    """Write any image as an OME-Zarr pyramid, or add levels to an OME-Zarr image."""
    check_count(levels)
    request = PyramidRequest(levels, factors, nodata, method and method.reducer)  # type: ignore[arg-type]
    if output is not None and resume:
        raise ArgumentError("--resume applies only to adding levels in place, without -o")
    if output is None and (layout or ome_version):
        raise ArgumentError("--layout and --ome-version apply only with -o")
    if output is None and source.exists() and not ome.is_group(source):
        raise ArgumentError(f"{source} is not an OME-Zarr image, so give -o OUT.ome.zarr")
    if output is not None and output.suffix.lower() != ".zarr":
        raise ArgumentError(f"a pyramid is written as OME-Zarr, so {output} must end in .zarr")
    with workers(scheduler) as executor:
        runner = shrinking.Runner(executor, show_tasks)
        if output is None:
            return _extend(source, request, resume, runner)
        destination = Destination(output, outputs.OME_ZARR)
        with inputs.reading(source, destination.folder) as opened:
            image = layouts.for_shrinking(opened, layout)
            _write(source, image, destination, request, ome_version, runner)


def _extend(image: Path, request: PyramidRequest, resumes: bool, runner: shrinking.Runner) -> None:
    with file_errors("add levels to", image):
        added = add_levels(image, request, resumes, *runner)
    for level in added:
        print_line(f"{image / level.path}: {level.job.shape}")
    if not added:
        print_line(f"{image} has its levels.")


def _write(
    source: Path,
    image: Store,
    destination: Destination,
    request: PyramidRequest,
    version: Version | None,
    runner: shrinking.Runner,
) -> None:
    """The input is copied to level 0, and each other level is made from the draft's last."""
    destination = sources.with_labels(destination, image, source)
    image, reducer, before = sources.prepared(image, request.nodata, request.reducer, destination)
    request = _for_draft(request._replace(reducer=reducer), image)
    job = jobs.copy_job(image.spec)
    result = resampling.of_result(image.description, job, reducer)
    hints = {
        "grain": image.chunks,
        "zarr_format": version and (2 if version is Version.ZARR_2 else 3),
    }
    result = result.but(private={**result.private, **hints})
    with drafts.drafting([destination], [(image.spec, result)]) as (draft,):
        tally = runner.fill(job, image, draft.sink, "Level 0")
        shrinking.write_labels(image, draft, (1,) * len(image.shape), runner)
        image.close()
        image.check_unchanged()
        added = list(shrinking.write_levels(draft, request, runner))
        drafts.publish([destination], [draft], [tally], source)
    results.report(destination, draft, result.layout, before)
    for path, level in added:
        print_line(f"{destination.path / path}: {level.job.shape}")


def _for_draft(request: PyramidRequest, image: Store) -> PyramidRequest:
    """The draft has its own names and order of axes. A wrong option is refused before the copy."""
    description = image.description.with_others_as_time()
    each = by_axis(request.factors, description)
    resampling.downsampling_job(image.spec, description, str(request.reducer), each)
    named = {
        axis.role.replace("S", "C"): f
        for axis, f in zip(description.axes, each, strict=True)
        if f > 1
    }
    if not named or POSITIONS in named:
        raise ArgumentError("no axis would shrink; give --factors with one above 1, and not for p")
    return request._replace(factors=named, nodata=description.nodata, colour=description.colour)
