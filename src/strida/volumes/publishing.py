"""Moves a pyramid's finished levels from their draft into the image, and lists them there.

That takes several steps. The draft's manifest records them first, so the next run can undo them.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from strida.core.files import FileError
from strida.core.platform.files import remove, replace, sync
from strida.volumes.folders import sync_tree
from strida.volumes.formats.zarr import groups
from strida.volumes.formats.zarr.arrays import DOCUMENT, read_json, tally_of
from strida.volumes.formats.zarr.ome import Image, write_json
from strida.volumes.stores import DRAFT_LOST, from_extra

DRAFT, MANIFEST, LEVELS = ".strida-pyramid", "plan.json", "levels"
MOVING = "moving"  # The manifest's entry for the levels that are being published.


class Built(NamedTuple):
    image: str  # The folder of the image or the label image, from the root.
    path: str  # From the root too.
    tally: int


def publish(root: Path, levels: Sequence[Built], documents: dict[str, object]) -> None:
    """`documents` has the new content of each metadata file, with the image's first."""
    if not (root / DRAFT / MANIFEST).exists():
        raise FileError(DRAFT_LOST)
    sync_tree(root / DRAFT / LEVELS)  # Or a power cut could leave listed levels with no data.
    _record_moving(root, levels)
    moved = []
    try:
        for level in levels:
            _move_in(root, level.path)
            moved.append(root / level.path)
            if tally_of(root / level.path) != level.tally:
                raise FileError(DRAFT_LOST)
    except Exception:
        for path in moved:  # The manifest may be gone, and then nothing else would clear them.
            remove(path)
        raise
    for name, document in reversed(documents.items()):
        write_json(root / name, document)
    _consolidate(root, {level.image for level in levels})
    discard(root / DRAFT)


def _record_moving(root: Path, levels: Sequence[Built]) -> None:
    manifest = root / DRAFT / MANIFEST
    write_json(manifest, read_json(manifest) | {MOVING: levels})
    sync(manifest.parent)


def _move_in(root: Path, path: str) -> None:
    target = root / path
    if not target.parent.exists():
        zarr, version = from_extra("zarr"), 3 if (root / DOCUMENT).exists() else 2
        zarr.open_group(zarr.storage.LocalStore(target.parent), mode="a", zarr_format=version)
    replace(root / DRAFT / LEVELS / path, target)
    sync(target.parent)


def withdraw(root: Path) -> None:
    """Undo a `publish` that was stopped, so that its levels are checked like any other draft.

    Each step can be done again, should this be stopped too.
    """
    manifest, drafts = root / DRAFT / MANIFEST, root / DRAFT / LEVELS
    levels = (
        [Built(*level) for level in read_json(manifest).get(MOVING, ())]
        if manifest.exists()
        else []
    )
    if not levels:
        return
    moved = [x for x in levels if (root / x.path).exists() and not (drafts / x.path).exists()]
    for level in moved:
        if tally_of(root / level.path) != level.tally:
            raise FileError(
                f"{root / level.path} has changed since a stopped run put it there; "
                f"delete it, or delete {root / DRAFT} to keep it"
            )
    own = {root / x.path for x in levels if x in moved or not (root / x.path).exists()}
    folders = {level.image for level in levels if (root / level.image).exists()}
    for folder in folders:
        _unlist(Image(root / folder), own)
    _consolidate(root, folders)
    for level in moved:
        (drafts / level.path).parent.mkdir(parents=True, exist_ok=True)
        replace(root / level.path, drafts / level.path)
    _record_moving(root, [])


def _unlist(image: Image, paths: set[Path]) -> None:
    kept = [each for each in image.datasets if image.path / each["path"] not in paths]
    if kept != image.datasets[: len(kept)]:
        raise FileError(f"{image.path} has gained levels since a run stopped; delete {DRAFT}")
    if kept != image.datasets:
        image.datasets[:] = kept
        write_json(image.file, image.document)


def _consolidate(root: Path, images: Iterable[str]) -> None:
    groups.consolidate(root, [root / image for image in images])


def discard(draft: Path) -> None:
    """Its manifest goes first, so that a half-deleted draft is never trusted."""
    if draft.exists():
        (draft / MANIFEST).unlink(missing_ok=True)
        remove(draft)
