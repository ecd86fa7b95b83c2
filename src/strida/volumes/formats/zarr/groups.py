"""Keeps the consolidated metadata of Zarr groups current."""

import itertools
import warnings
from collections.abc import Iterable
from contextlib import nullcontext
from pathlib import Path

from strida.volumes.folders import locked
from strida.volumes.formats.zarr.ome import Group, is_group
from strida.volumes.stores import from_extra


def consolidate(root: Path, changed: Iterable[Path]) -> None:
    """Renew the summaries of the changed groups, and of those around them that have one.

    The caller is the only one to write within `root`.
    """
    root = root.resolve()
    inner = {
        x
        for path in changed
        for x in (path.resolve(), *path.resolve().parents)
        if root in x.parents
    }
    groups = {*filter(is_group, inner), root, *itertools.takewhile(is_group, root.parents)}
    for group in filter(_is_consolidated, sorted(groups, reverse=True)):
        zarr = from_extra("zarr")
        # Runs on two images of a plate take turns at its summary.
        lock = locked(group, waits=True) if group in root.parents else nullcontext()
        with lock, warnings.catch_warnings(action="ignore"):  # That Zarr 3 does not specify it.
            zarr.consolidate_metadata(zarr.storage.LocalStore(group))


def _is_consolidated(path: Path) -> bool:
    """Whether it has a summary of its children, which readers take in place of them."""
    return (path / ".zmetadata").exists() or bool(Group(path).document.get("consolidated_metadata"))
