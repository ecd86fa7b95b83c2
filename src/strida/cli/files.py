"""Reading inputs, and writing results so that a failure leaves every existing file alone."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from strida.cli import pictures
from strida.cli.errors import FileError, file_errors
from strida.core.dtypes import Array

OUTPUT_SUFFIXES = (".npy", *pictures.WRITABLE)


def is_array_file(path: Path) -> bool:
    return path.suffix.lower() == ".npy"


def read(path: Path) -> Array:
    with file_errors("read", path), path.open("rb") as file:
        if is_array_file(path):
            return np.lib.format.read_array(file, allow_pickle=False)
        return pictures.read(file)


def check_outputs(paths: Sequence[Path]) -> None:
    """Refuse, before any work is done, the paths that `write_all` must not be given."""
    for position, path in enumerate(paths):
        with file_errors("write", path):
            if path.suffix.lower() not in OUTPUT_SUFFIXES:
                raise FileError(f"the name must end in one of {', '.join(OUTPUT_SUFFIXES)}")
            if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
                raise FileError("it exists, and is not a writable file")
            if path.resolve() in [earlier.resolve() for earlier in paths[:position]]:
                raise FileError("it is named for two results")


def write_all(results: Mapping[Path, Array], layout: str | None) -> None:
    """Write each result beside its destination, and move them in only when all are complete."""
    with ExitStack() as cleanup:
        drafts = {}
        for path, array in results.items():
            with file_errors("write", path):
                folder = TemporaryDirectory(prefix=".strida-", dir=path.resolve().parent)
                drafts[path] = Path(cleanup.enter_context(folder), path.name)
                _write(drafts[path], array, layout)
                if path.exists():
                    shutil.copymode(path, drafts[path])
        for path, draft in drafts.items():
            with file_errors("write", path):
                draft.replace(path.resolve())  # Resolved, so that a link stays a link.


def _write(path: Path, array: Array, layout: str | None) -> None:
    if is_array_file(path):
        with path.open("wb") as file:  # Given a name, NumPy would turn x.NPY into x.NPY.npy.
            np.save(file, array, allow_pickle=False)
    else:
        pictures.write(path, array, layout)
