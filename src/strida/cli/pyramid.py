"""`strida pyramid`: add levels to an OME-Zarr image."""

from pathlib import Path
from typing import Annotated

import typer

from strida.cli import values
from strida.cli.listings import print_line
from strida.cli.progress import show_tasks
from strida.core.files import file_errors
from strida.volumes.pyramid import PyramidRequest, add_levels
from strida.volumes.streaming import workers


def pyramid(
    image: Annotated[Path, typer.Argument(metavar="IMAGE.zarr", help="OME-Zarr 0.4 or 0.5.")],
    levels: Annotated[int, typer.Option(metavar="N", help="How many levels to add.")],
    factors: Annotated[
        dict[str, int] | None,
        typer.Option(
            help="As in z=1,y=2,x=2. Default: 2 on each spatial axis.",
            metavar="AXIS=N,...",
            parser=values.factors,
        ),
    ] = None,
    nodata: Annotated[
        float | None,
        typer.Option(
            help="Leave out elements of this value, or nan.", metavar="V", parser=values.number
        ),
    ] = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on with a run that was stopped.")
    ] = False,
    scheduler: values.Scheduler = None,
) -> None:
    """Add smaller levels to an OME-Zarr image: means of the image, and modes of its labels."""
    with workers(scheduler) as executor, file_errors("add levels to", image):
        added = add_levels(
            image, PyramidRequest(levels, factors, nodata), resume, executor, show_tasks
        )
    for level in added:
        print_line(f"{image / level.path}: {level.shape}")
    if not added:
        print_line(f"{image} has its levels.")
