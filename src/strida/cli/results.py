"""What the commands that write images say about them."""

from collections.abc import Sequence

import typer

from strida.cli.listings import print_line
from strida.core.text import printable
from strida.volumes.description import Fact
from strida.volumes.drafts import Destination
from strida.volumes.formats.draft import Draft
from strida.volumes.formats.tiff.geotiff import world_file_beside


def report(destination: Destination, draft: Draft, layout: str, before: set[Fact]) -> None:
    """`before` has the input's facts. The shape and the layout are given in the file's order."""
    order: Sequence[int] = draft.order or range(len(layout))
    shape, letters = tuple(draft.sink.shape[n] for n in order), "".join(layout[n] for n in order)
    print_line(f"{destination.path}: {shape} {draft.sink.spec.dtype} {letters}")
    _report_losses(destination, draft, before)
    if Fact.PLACEMENT not in draft.kept and (world := world_file_beside(destination.path)):
        _note(f"{world} was not updated, so it may put {destination.path} in the wrong place")


def _note(text: str) -> None:
    typer.echo(printable(f"note: {text}"), err=True)


def _report_losses(destination: Destination, draft: Draft, before: set[Fact]) -> None:
    described = draft.description
    lost = (described.facts & before) - set(draft.kept) | described.dropped
    names = [
        f"{fact} ({described.nodata})" if fact is Fact.NODATA else str(fact)
        for fact in Fact
        if fact in lost
    ]
    if names:
        listed = " or ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
        _note(f"{destination.path} cannot hold {listed}")
