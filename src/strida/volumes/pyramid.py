"""Adds levels to an OME-Zarr image and its labels.

They are built in a *draft* folder inside the image, beside a plan and a mark for each finished
task. Only when all are complete do they move into place, and the metadata changes last.
"""

import fcntl
import functools
import itertools
import os
import shutil
import warnings
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from strida.core import dtypes
from strida.core.dtypes import Number
from strida.core.errors import ArgumentError
from strida.core.files import FileError
from strida.core.spec import Shape, Spec
from strida.pooling.downsampling import Downsampling
from strida.volumes import ome_zarr
from strida.volumes.ome_zarr import DOCUMENT, Image, read_json, write_json
from strida.volumes.stores import from_extra
from strida.volumes.streaming import Transfer, run_tasks
from strida.volumes.zarr_arrays import ZarrArray

DRAFT, PLAN, COMPLETE = ".strida-pyramid", "plan.json", "complete"
MOST_LEVELS = 64
DEFAULT_FACTOR = 2
# Takes a title, a number of tasks, how many are done already, and an iterator that runs the rest.
Progress = Callable[[str, int, int, Iterator[None]], None]


class Level(NamedTuple):
    """Its paths start from the image."""

    path: str
    source: str
    shape: Shape
    factors: Shape
    how: Downsampling


class Request(NamedTuple):
    levels: int
    factors: Mapping[str, int] | None = None  # By the axes' names.
    nodata: Number | None = None


def add_levels(
    root: Path, request: Request, resumes: bool, executor: Executor, progress: Progress
) -> list[Level]:
    """Returns those that were added. With `resumes`, an earlier run's finished tasks are kept."""
    draft = root / DRAFT
    with _locked(root):
        was_stopped = (draft / PLAN).exists()
        if was_stopped and (draft / COMPLETE).exists():
            _publish(root, draft)
            return []
        image = Image(root)
        if resumes and not was_stopped and len(image.datasets) > request.levels:
            return []
        levels, documents = _planned(image, request)
        plan = {
            "levels": [level.path for level in levels],
            "shapes": [list(level.shape) for level in levels],
            "nodata": repr(request.nodata),
            "documents": documents,
        }
        if not (resumes and was_stopped):
            _discard(draft)
            draft.mkdir()
            write_json(draft / PLAN, plan)
        elif read_json(draft / PLAN) != plan:
            raise FileError("the stopped run had other options; repeat them, or leave out --resume")
        for number, level in enumerate(levels):
            _build(root, level, draft / f"tasks {number}", executor, progress)
        (draft / COMPLETE).touch()
        _publish(root, draft)
    return levels


@contextmanager
def _locked(root: Path) -> Iterator[None]:
    folder = os.open(root, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise FileError("another run is adding levels to it") from None
        yield
    finally:
        os.close(folder)


def _planned(image: Image, request: Request) -> tuple[list[Level], dict[str, Any]]:
    """The new levels, and the content of each metadata file that then changes."""
    if not 1 <= request.levels <= MOST_LEVELS:
        raise ArgumentError(f"--levels must be from 1 to {MOST_LEVELS}, not {request.levels}")
    factors = request.factors or dict.fromkeys(image.spatial_names, DEFAULT_FACTOR)
    if unknown := [name for name in factors if name not in image.names]:
        raise ArgumentError(f"--factors names {unknown}, but the image's axes are {image.names}")
    if max(factors.values(), default=1) == 1:
        raise ArgumentError("no axis would shrink; give --factors with one above 1")
    levels: list[Level] = []
    documents, total = {}, len(image.datasets) + request.levels
    for each in (image, *image.label_images()):
        nodata = request.nodata if each is image else None
        how = Downsampling("mode" if each.holds_labels else "avg", nodata, keeps_partial=True)
        levels += _levels_of(
            each, each.path.relative_to(image.path), total - len(each.datasets), factors, how
        )
        documents[str(each.file.relative_to(image.path))] = each.document
    return levels, documents


def _levels_of(
    image: Image, folder: Path, count: int, factors: Mapping[str, int], how: Downsampling
) -> Iterator[Level]:
    spec, source = image.level(-1).spec, image.datasets[-1]["path"]
    how = how._replace(reducer="mode") if spec.dtype == dtypes.BOOL else how
    for _ in range(count):
        # An axis of one cell cannot shrink, so its scale must not grow.
        own = tuple(
            factors.get(name, 1) if size > 1 else 1
            for name, size in zip(image.names, spec.shape, strict=True)
        )
        spec, path = Spec(how.job(spec, own).shape, spec.dtype), image.add_level(own)
        yield Level(str(folder / path), str(folder / source), spec.shape, own, how)
        source = path


def _build(root: Path, level: Level, marks: Path, executor: Executor, progress: Progress) -> None:
    drafts = root / DRAFT / "levels"
    source = ZarrArray((drafts if (drafts / level.source).exists() else root) / level.source)
    sink = ome_zarr.create_like(drafts / level.path, source, level.shape)
    if not sink.spec.size:
        return
    transfer = Transfer.of(level.how.job(source.spec, level.factors), [source], [sink])
    # Marks count only for the same division into tasks, which another version may not have.
    marks = (marks / f"{transfer.tasks} of {transfer.unit}").resolve()
    marks.mkdir(parents=True, exist_ok=True)
    left = [number for number in range(transfer.tasks) if not (marks / str(number)).exists()]
    running = run_tasks(executor, functools.partial(_run_and_mark, transfer, marks), left)
    progress(f"Level {level.path}", transfer.tasks, transfer.tasks - len(left), running)


def _run_and_mark(transfer: Transfer, marks: Path, number: int) -> None:
    transfer.run_task(number)
    (marks / str(number)).touch()


def _publish(root: Path, draft: Path) -> None:
    """Each step can be done again, should this be stopped."""
    plan, zarr = read_json(draft / PLAN), from_extra("zarr")
    version = 3 if (root / DOCUMENT).exists() else 2
    for path in plan["levels"]:
        if (built := draft / "levels" / path).exists():
            for leftover in built.rglob("*.partial"):  # Of a write that was killed.
                leftover.unlink()
            if not (root / path).parent.exists():
                zarr.open_group(
                    zarr.storage.LocalStore((root / path).parent), mode="a", zarr_format=version
                )
            built.rename(root / path)
    for name, document in reversed(plan["documents"].items()):
        write_json(root / name, document)
    groups = {
        group for name in plan["documents"] for group in _groups_around(root.resolve() / name)
    }
    for group in filter(_is_consolidated, sorted(groups, reverse=True)):
        with warnings.catch_warnings(action="ignore"):  # That Zarr 3 does not specify it.
            zarr.consolidate_metadata(zarr.storage.LocalStore(group))
    _discard(draft)


def _groups_around(path: Path) -> Iterator[Path]:
    def is_group(folder: Path) -> bool:
        return (folder / DOCUMENT).exists() or (folder / ".zgroup").exists()

    return itertools.takewhile(is_group, path.parents)


def _is_consolidated(path: Path) -> bool:
    """Whether it has a summary of its children, which readers take in place of them."""
    return (path / ".zmetadata").exists() or bool(
        ome_zarr.Group(path).document.get("consolidated_metadata")
    )


def _discard(draft: Path) -> None:
    """The marks of its state go first, so that a half-deleted draft is never trusted."""
    if draft.exists():
        for name in (PLAN, COMPLETE):
            (draft / name).unlink(missing_ok=True)
        shutil.rmtree(draft)
