"""The errors that strida raises on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

__all__ = [
    "ArgumentError", "BoundsError", "DTypeError", "DeviceError", "ExchangeError", "LinAlgError",
    "ModelError", "ShapeError", "StridaError", "TracingError",
]  # fmt: skip


class StridaError(Exception):
    """Base of every deliberate error."""

    culprit = ""  # The name that stands in front of the message.


class ShapeError(StridaError, ValueError):
    """A shape, layout or window that the operator cannot work with."""


class DTypeError(StridaError, TypeError):
    """A data type that the operator does not take, or a value that a type cannot hold."""


class ArgumentError(StridaError, ValueError):
    """An option or setting with a value that means nothing."""


class BoundsError(ShapeError, IndexError):
    """An index that lies outside its array."""


class LinAlgError(StridaError, np.linalg.LinAlgError):
    """A matrix whose values rule the operation out, such as a singular one."""


class ExchangeError(StridaError, BufferError):
    """Memory that cannot be shared with another library in the way that was asked."""


class TracingError(StridaError, TypeError):
    """Something that cannot be done with a traced value, or inside a graph or a gradient."""


class DeviceError(StridaError):
    """A device is missing, lacks a feature or is out of memory."""


class ModelError(StridaError):
    """A model or saved program that cannot be used."""


# What NumPy raises, and what that means. The first match counts.
_FROM_NUMPY: dict[type[Exception], type[StridaError]] = {
    np.linalg.LinAlgError: LinAlgError,
    IndexError: BoundsError,
    ValueError: ShapeError,
    TypeError: DTypeError,
    OverflowError: DTypeError,
    MemoryError: DeviceError,
}
# What a rule raises when a file gives it attributes or inputs that make no sense.
MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)
NUMPY_ERRORS: tuple[type[Exception], ...] = (StridaError, *_FROM_NUMPY)


def translated(error: Exception, context: str = "") -> StridaError:
    """One of `NUMPY_ERRORS` as strida's own, with `context` after NumPy's words."""
    if isinstance(error, StridaError):
        return error
    kind = next(ours for theirs, ours in _FROM_NUMPY.items() if isinstance(error, theirs))
    return kind(f"{str(error).strip(' .')}; {context}" if context else str(error))


def name_culprit(error: StridaError, culprit: str) -> StridaError:
    if error.culprit != culprit:
        error.args, error.culprit = (f"{culprit}: {error}",), culprit
    return error


def rename_culprit(error: StridaError, culprit: str) -> StridaError:
    """Name the function that the user called, in place of one that it is built from."""
    error.args, error.culprit = (str(error).removeprefix(f"{error.culprit}: "),), ""
    return name_culprit(error, culprit)


@contextmanager
def blame(operator: str) -> Iterator[None]:
    """Put the operator's name in front of any deliberate error raised inside."""
    try:
        yield
    except StridaError as error:
        name_culprit(error, operator)
        raise
