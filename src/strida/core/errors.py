"""The errors that strida raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class StridaError(Exception):
    """Base of every deliberate error."""


class ShapeError(StridaError, ValueError):
    """A shape, layout or window that the operator cannot work with."""


class DTypeError(StridaError, TypeError):
    """A data type that the operator does not take, or a value that a type cannot hold."""


class ArgumentError(StridaError, ValueError):
    """An option or setting with a value that means nothing."""


class BoundsError(ShapeError, IndexError):
    """An index that lies outside its array."""


class DeviceError(StridaError):
    """A device is missing, lacks a feature or is out of memory."""


class ModelError(StridaError):
    """A model or saved program that cannot be used."""


def name_culprit(error: StridaError, culprit: str) -> StridaError:
    error.args = (f"{culprit}: {error}",)
    return error


@contextmanager
def blame(operator: str) -> Iterator[None]:
    """Put the operator's name in front of any deliberate error raised inside."""
    try:
        yield
    except StridaError as error:
        name_culprit(error, operator)
        raise
