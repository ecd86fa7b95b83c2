"""Writing a file so that a failure leaves the old one alone."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

from strida.core.errors import ModelError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file, which takes the place of `path` when it is complete."""
    path = path.resolve()  # So that a link stays a link.
    with TemporaryDirectory(prefix=".strida-", dir=path.parent) as folder:
        draft = Path(folder, path.name)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        draft.replace(path)


@contextmanager
def saving(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """`replacing`, for a model, a program or a checkpoint."""
    try:
        with replacing(Path(path)) as file:
            yield file
    except OSError as error:
        raise ModelError(f"cannot write {path}: {error.strerror}") from None
