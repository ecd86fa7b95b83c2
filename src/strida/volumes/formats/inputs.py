"""Opens any input, by its content or its name."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from strida.core.files import FileError, file_errors
from strida.core.platform.files import draft_folder
from strida.volumes.formats import hdf5, nifti, npy, pictures, slices
from strida.volumes.formats.tiff import reading as tiff
from strida.volumes.formats.zarr import ome
from strida.volumes.formats.zarr.arrays import ZarrArray, is_array
from strida.volumes.stamps import check_stamps, stamps_of
from strida.volumes.stores import Store


@contextmanager
def reading(path: Path, scratch_parent: Path) -> Iterator[Store]:
    """A file that must be unpacked first is kept in `scratch_parent` while it is open."""
    with ExitStack() as cleanup:
        with file_errors("read", path):
            store = _open(path, lambda: cleanup.enter_context(draft_folder(scratch_parent)))
        cleanup.callback(store.close)
        yield store


def _open(path: Path, scratch: Callable[[], Path]) -> Store:
    if path.is_dir():
        return _open_folder(path)
    # A path may go on inside a file, to one of its datasets or images.
    file = next(filter(Path.is_file, (path, *path.parents)), path)
    part = None if file == path else path.relative_to(file).as_posix()
    return _watched(file, functools.partial(_open_file, part=part, scratch=scratch))


def _watched(path: Path, open_file: Callable[[Path], Store]) -> Store:
    stamps = stamps_of([path])  # Before the header is read, which they must vouch for too.
    try:
        store = open_file(path)
    finally:
        check_stamps(stamps)
    store.watch_files(stamps)
    return store


def _open_file(path: Path, part: str | None, scratch: Callable[[], Path]) -> Store:
    name = path.name.lower()
    if not name.endswith(".npy") and tiff.is_tiff(path):
        return tiff.open_tiff(path, part)
    if name.endswith(".ome"):
        return tiff.open_companion(path, part)
    if hdf5.is_hdf5(path):
        return hdf5.open_hdf5(path, part)
    if part is not None:
        raise FileError(f"{path} is a file that holds one image, so it has no part {part!r}")
    if name.endswith(".npy"):
        return npy.open_npy(path)
    if name.endswith(nifti.SUFFIXES):
        return nifti.open_nifti(path, scratch)
    return pictures.open_picture(path)


def _open_slice(path: Path) -> Store:
    return _watched(path, tiff.open_tiff if tiff.is_tiff(path) else pictures.open_picture)


def _open_folder(path: Path) -> Store:
    if is_array(path):
        return ZarrArray(path).watched()
    if ome.is_group(path):
        return ome.open_image(path)
    if (store := slices.open_slices(path, _open_slice)) is None:
        raise FileError(
            "it is a folder, but neither a Zarr array nor an OME-Zarr image, "
            "and it holds no numbered pictures"
        )
    return store
