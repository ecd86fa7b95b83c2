"""How the command reports a failure."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from strida.core.errors import StridaError


class FileError(StridaError):
    """A file that cannot be read, or a result that cannot be written."""


@contextmanager
def file_errors(verb: str, path: Path) -> Iterator[None]:
    """Name the file in whatever goes wrong inside.

    Every exception is caught, because decoders fail on damaged input with nearly any of them.
    """
    try:
        yield
    except Exception as error:
        reason = getattr(error, "strerror", None) or str(error) or type(error).__name__
        raise FileError(f"cannot {verb} {path}: {reason}") from error
