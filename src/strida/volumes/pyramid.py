"""Adds levels to an OME-Zarr image and its labels.

They are built in a *draft* folder inside the image, beside a manifest and a mark for each finished
task. Only when all are complete do they move into place, and the metadata changes last.

A mark counts only while its level's source is unchanged and its task's chunks are as it left them.
"""

import functools
import math
from concurrent.futures import Executor
from contextlib import ExitStack, suppress
from pathlib import Path

from strida.core.files import FileError, file_errors
from strida.core.platform.files import remove
from strida.volumes import publishing
from strida.volumes.folders import locked
from strida.volumes.formats.zarr.arrays import ZarrArray, read_json
from strida.volumes.formats.zarr.creation import create_level
from strida.volumes.formats.zarr.ome import Image, write_json
from strida.volumes.levels import Level, Manifest, PyramidRequest, manifest_for
from strida.volumes.publishing import DRAFT, LEVELS, MANIFEST, Built
from strida.volumes.streaming import Progress, Transfer, run_tasks


def add_levels(
    root: Path, request: PyramidRequest, resumes: bool, executor: Executor, progress: Progress
) -> list[Level]:
    """Returns those that were added. With `resumes`, an earlier run's finished tasks are kept."""
    with ExitStack() as locks:
        locks.enter_context(locked(root))
        for labels in {each.path.resolve() for each in Image(root).label_images()}:
            locks.enter_context(locked(labels))  # A run may be given one as its image.
        publishing.withdraw(root)
        image, was_stopped = Image(root), (root / DRAFT / MANIFEST).exists()
        is_done = resumes and not was_stopped and len(image.datasets) > (request.levels or math.inf)
        if is_done or not (manifest := manifest_for(image, request)).levels:
            publishing.discard(root / DRAFT)
            return []
        arrays = _watched_sources(root, manifest)
        _prepare_draft(root / DRAFT, manifest, resumes and was_stopped)
        built = []
        for number, level in enumerate(manifest.levels):
            marks = root / DRAFT / f"tasks {number}"
            sink, tally = _build(level, arrays[level.source], marks, executor, progress)
            arrays[level.path] = sink
            built.append(Built(level.image, level.path, tally))
        for array in arrays.values():
            array.check_unchanged()
        if manifest_for(Image(root), request).summary() != manifest.summary():
            raise FileError("its metadata changed during the run")
        publishing.publish(root, built, manifest.documents)
    return manifest.levels


def _watched_sources(root: Path, manifest: Manifest) -> dict[str, ZarrArray]:
    """The existing levels that the new ones are made from."""
    arrays, new = {}, {level.path for level in manifest.levels}
    for name in (level.source for level in manifest.levels if level.source not in new):
        with file_errors("read", root / name):
            arrays[name] = ZarrArray(root / name).watched()
    return arrays


def _prepare_draft(draft: Path, manifest: Manifest, resumes: bool) -> None:
    if not resumes:
        publishing.discard(draft)
        draft.mkdir()
        write_json(draft / MANIFEST, {"summary": manifest.summary()})
    elif read_json(draft / MANIFEST).get("summary") != manifest.summary():
        raise FileError(
            "the stopped run had other options, or the image's metadata has changed since; "
            "repeat the options, or leave out --resume to start again"
        )


def _build(
    level: Level, source: ZarrArray, marks: Path, executor: Executor, progress: Progress
) -> tuple[ZarrArray, int]:
    """The level's draft, which is watched from then on, and its tally."""
    path = marks.with_name(LEVELS) / level.path
    current = marks / f"from {source.fingerprint:x}"
    with file_errors("write", path):
        if not current.exists():
            for stale in filter(Path.exists, (path, marks)):
                remove(stale)
            current.mkdir(parents=True)
        sink = create_level(path, source, level.job.shape, level.description)
    tally = 0
    if sink.spec.size:
        transfer = Transfer.of(level.job, [source], [sink])
        task = functools.partial(_run_unless_marked, transfer, sink, current.resolve())
        tally = sum(run_tasks(executor, transfer, task, f"Level {level.path}", progress))
    with file_errors("write", path):
        for leftover in path.rglob("*.partial"):  # Of a write that was killed.
            leftover.unlink()
        sink.watched()
    sink.check_complete(tally)
    return sink, tally


def _run_unless_marked(transfer: Transfer, sink: ZarrArray, marks: Path, number: int) -> int:
    """Returns the task's tally."""
    # The name has the division into tasks, which another version may not share.
    mark = marks / f"{number} of {transfer.tasks} in {transfer.unit}"
    with suppress(FileNotFoundError):
        marked = mark.read_bytes()
        tally, checksum = sink.audit(transfer.units_of(number))
        if marked == b"%d %d" % (tally, checksum):
            return tally
    (tally,) = transfer.run_task(number)
    _, checksum = sink.audit(transfer.units_of(number))
    with file_errors("write", mark):
        mark.write_bytes(b"%d %d" % (tally, checksum))
    return tally
