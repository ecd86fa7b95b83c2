"""Writing results so that a failure leaves every existing file alone.

Each result is written as a *draft*, in a folder of its own beside its destination.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from strida.core.files import FileError, file_errors, replace_all
from strida.core.platform.files import draft_folder
from strida.core.spec import Spec
from strida.volumes.description import Description
from strida.volumes.folders import sync_tree
from strida.volumes.formats import outputs
from strida.volumes.formats.draft import Draft
from strida.volumes.formats.outputs import Format
from strida.volumes.formats.zarr import groups, ome
from strida.volumes.formats.zarr.arrays import is_array


class Destination(NamedTuple):
    path: Path
    format: Format
    labels: frozenset[str] = frozenset()  # The label images that the result will have.

    @classmethod
    def of(cls, path: Path) -> "Destination":
        with file_errors("write", path):
            return cls(path, outputs.format_of(path))

    @property
    def folder(self) -> Path:
        return self.path.resolve().parent


def check(destinations: Sequence[Destination], source: Path) -> None:
    """Refuse, before any work is done, the destinations that `drafting` must not be given."""
    for position, (path, form, labels) in enumerate(destinations):
        with file_errors("write", path):
            if path.resolve() in source.resolve().parents:
                raise FileError("the input is only a part of it, and the rest would be lost")
            if path.exists() and form.is_zarr:
                _check_replaceable(path, form, labels)
            elif path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
                raise FileError("it exists, and is not a writable file")
            if path.resolve() in [earlier.path.resolve() for earlier in destinations[:position]]:
                raise FileError("it is named for two results")


def _check_replaceable(path: Path, form: Format, labels: frozenset[str]) -> None:
    """A folder is deleted with all in it, so it must hold nothing but an earlier result."""
    if is_array(path):
        return
    group = ome.Group(path)
    if form is not outputs.OME_ZARR or not (group.is_series or "multiscales" in group.ome):
        also = " or an OME-Zarr image" if form is outputs.OME_ZARR else ""
        raise FileError(f"it exists, and is not a Zarr array{also}")
    own = {x.name for x in path.iterdir() if x.name.isdecimal()} if group.is_series else set()
    for name in own:
        _check_replaceable(path / name, form, frozenset())
    if not group.is_series:
        own = {Path(level["path"]).parts[0] for level in ome.Image(path).datasets}
        own |= {"labels"} if labels and set(ome.listed_labels(path / "labels")) <= labels else set()
    for entry in path.iterdir():
        if entry.is_dir() and entry.name not in own and not entry.name.startswith("."):
            raise FileError(f"it exists, and replacing it would delete {entry}")


@contextmanager
def drafting(
    destinations: Sequence[Destination], results: Sequence[tuple[Spec, Description]]
) -> Iterator[list[Draft]]:
    """A draft for each destination. Those that are not published are deleted."""
    with ExitStack() as cleanup:
        drafts = []
        for destination, (spec, description) in zip(destinations, results, strict=True):
            with file_errors("write", destination.path):
                folder = cleanup.enter_context(draft_folder(destination.folder))
                path = folder / f"new {destination.path.name.lower()}"
                drafts.append(destination.format.create(path, spec, description))
                drafts[-1].sink.call(destination.path)
        yield drafts


def publish(
    destinations: Sequence[Destination],
    drafts: Sequence[Draft],
    tallies: Sequence[int],
    source: Path,
) -> None:
    """Move all the drafts into place, or none."""
    for destination, draft in zip(destinations, drafts, strict=True):
        with draft.sink.writing():
            if draft.finish is not None:
                draft.finish()
            if destination.path.exists():  # Or a power cut could lose both the old and the new.
                sync_tree(draft.path)
    for draft, tally in zip(drafts, tallies, strict=True):  # After the last step that takes time.
        draft.sink.check_complete(tally)
    check(destinations, source)  # Something else may have taken a name since the run began.
    replace_all([each.path for each in destinations], [draft.path for draft in drafts])
    for destination in destinations:
        if destination.format.is_zarr:
            with file_errors("list the result in the groups around", destination.path):
                groups.consolidate(destination.path, [])
