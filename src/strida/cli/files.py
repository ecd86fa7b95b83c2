"""Opening inputs, and writing results so that a failure leaves every existing file alone."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from strida.chunked.jobs import Box, key_of
from strida.cli import pictures
from strida.core.dtypes import Array
from strida.core.files import FileError, file_errors
from strida.core.spec import Spec
from strida.volumes import ome_zarr, stores, tiff, zarr_arrays
from strida.volumes.stores import Store

TIFF_SUFFIXES = (".tif", ".tiff")
OUTPUT_SUFFIXES = (".npy", ".zarr", *TIFF_SUFFIXES, *pictures.WRITABLE)


class Picture(Store):
    """It is decoded whole, so each worker would need all of it."""

    def __init__(self, path: Path, keeps_palette: bool) -> None:
        with path.open("rb") as file:
            self.pixels, self.palette = pictures.read(file, keeps_palette)
        super().__init__(path, self.pixels.shape, self.pixels.dtype)
        self.axes = "HWC"[: self.pixels.ndim]

    def _read(self, box: Box) -> Array:
        return self.pixels[key_of(box)]


def open_input(path: Path, layout: str | None = None, keeps_palette: bool = False) -> Store:
    """With a layout that is not a picture's, a TIFF is taken as it is stored."""
    with file_errors("read", path):
        if path.is_dir():
            return _open_zarr(path)
        if path.suffix.lower() == ".npy":
            return stores.open_npy(path)
        as_picture = layout in (None, *pictures.LAYOUTS)
        if tiff.is_tiff(path) and not (as_picture and tiff.needs_pillow(path)):
            return tiff.open_tiff(path, as_picture)
        return Picture(path, keeps_palette)


def _open_zarr(path: Path) -> Store:
    if not ome_zarr.is_array(path):
        if "multiscales" not in ome_zarr.Group(path).ome:
            raise FileError("it is a folder, but neither a Zarr array nor an OME-Zarr image")
        return ome_zarr.Image(path).level(0)
    array = zarr_arrays.ZarrArray(path)
    unnamed = {1: "L", 2: "HW", 3: f"{stores.UNKNOWN_AXIS}HW"}.get(len(array.shape))
    array.axes = zarr_arrays.axes_named(array.names) or unnamed
    return array


def check_outputs(paths: Sequence[Path]) -> None:
    """Refuse, before any work is done, the paths that `drafting` must not be given."""
    for position, path in enumerate(paths):
        with file_errors("write", path):
            if path.suffix.lower() not in OUTPUT_SUFFIXES:
                raise FileError(f"the name must end in one of {', '.join(OUTPUT_SUFFIXES)}")
            if path.suffix.lower() == ".zarr":
                if path.exists() and not ome_zarr.is_array(path):
                    raise FileError("it exists, and is not a Zarr array")
            elif path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
                raise FileError("it exists, and is not a writable file")
            if path.resolve() in [earlier.resolve() for earlier in paths[:position]]:
                raise FileError("it is named for two results")


@contextmanager
def drafting(
    paths: Sequence[Path], specs: Sequence[Spec], source: Store, layout: str
) -> Iterator[list[Store]]:
    """A store beside each path. They move into place only when all are complete."""
    with ExitStack() as cleanup:
        drafts, sinks = [], []
        for path, spec in zip(paths, specs, strict=True):
            with file_errors("write", path):
                folder = TemporaryDirectory(prefix=".strida-", dir=path.resolve().parent)
                drafts.append(Path(cleanup.enter_context(folder), f"new {path.name.lower()}"))
                sinks.append(_create(drafts[-1], spec, source, layout))
                sinks[-1].name = path
        yield sinks
        for path, draft, sink in zip(paths, drafts, sinks, strict=True):
            with file_errors("write", path):
                if draft.suffix in pictures.WRITABLE:
                    palette = source.palette if isinstance(source, Picture) else None
                    pictures.write(draft, sink.read(sink.whole), palette)
        for path, draft in zip(paths, drafts, strict=True):
            with file_errors("write", path):
                _move(draft, path.resolve())  # Resolved, so that a link stays a link.


def _create(draft: Path, spec: Spec, source: Store, layout: str) -> Store:
    if draft.suffix == ".zarr":
        return zarr_arrays.create_zarr(draft, spec, source, layout)
    if draft.suffix in TIFF_SUFFIXES:
        return tiff.create_tiff(draft, spec, layout)
    if draft.suffix in pictures.WRITABLE:  # It is encoded at the end.
        pictures.check_writable(draft.suffix, spec, layout)
    return stores.create_npy(draft.with_suffix(".npy"), spec, source.order)


def _move(draft: Path, path: Path) -> None:
    if path.exists():
        shutil.copymode(path, draft)
    if path.is_dir():  # A folder cannot be replaced in one step.
        path.rename(draft.with_name("old"))
    draft.replace(path)
