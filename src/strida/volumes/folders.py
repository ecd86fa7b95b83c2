"""Guards a folder's content against a power cut, and against other runs."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from strida.core.files import FileError

SYNC_THREADS, SYNC_BATCH = 16, 1024


def sync(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, would survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sync_tree(path: Path) -> None:
    """`sync`, for a file or for a folder and all in it. Calls that overlap share their waiting."""
    paths = itertools.chain([path], _below(path) if path.is_dir() else ())
    with ThreadPoolExecutor(SYNC_THREADS) as threads:
        while batch := list(itertools.islice(paths, SYNC_BATCH)):
            list(threads.map(sync, batch))


def _below(folder: Path) -> Iterator[Path]:
    with os.scandir(folder) as entries:  # Path.rglob would remember every name.
        for entry in entries:
            yield Path(entry)
            if entry.is_dir():
                yield from _below(Path(entry))


@contextmanager
def locked(folder: Path, waits: bool = False) -> Iterator[None]:
    """Keep other runs from changing a Zarr group. The lock ends with the process."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
        except BlockingIOError:
            raise FileError("another run is adding levels to it") from None
        yield
    finally:
        os.close(descriptor)
