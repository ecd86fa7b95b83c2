"""How a program's constants come from weights, so that a stored program can make them again.

A stored program must be right for any values of the large weights, since nothing hashes those. So
the compiler may look only at *transparent* constants. Code that has to look at another one says so
with `note_read`, and the program is then not stored.
"""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from strida.core.dtypes import Array
from strida.core.spec import stored_part
from strida.ops.attributes import Attributes

if TYPE_CHECKING:
    from strida.kernel.lang.calling import Launch

MOST_TRANSPARENT_BYTES = 2**14


class Source(NamedTuple):
    """A constant's data, and its recipe unless it was given."""

    data: Array
    recipe: "Folded | Packed | None"


class Folded(NamedTuple):
    """One result of an operator."""

    op: str
    attributes: Attributes
    inputs: tuple[Source, ...]
    result: int


class Packed(NamedTuple):
    launch: "Launch"
    source: Source
    offset: int  # In elements.


def place_of(array: Array) -> Hashable:
    """Equal for two arrays that are the same view of the same memory."""
    return array.__array_interface__["data"][0], array.shape, array.strides, array.dtype


def is_transparent(array: Array) -> bool:
    """Small arrays are, and so are vectors of any length, such as biases."""
    if array.nbytes <= MOST_TRANSPARENT_BYTES:
        return True
    part = stored_part(array)
    return part.nbytes <= MOST_TRANSPARENT_BYTES or part.size == max(part.shape)


class Reads:
    has_opaque = False  # Whether the numbers in a constant that is not transparent were read.


_READS: ContextVar[Reads | None] = ContextVar("reads", default=None)


@contextmanager
def watching_reads() -> Iterator[Reads]:
    token = _READS.set(reads := Reads())
    try:
        yield reads
    finally:
        _READS.reset(token)


def note_read(array: Array) -> None:
    if not is_transparent(array):
        note_opaque_read()


def note_opaque_read() -> None:
    if reads := _READS.get():
        reads.has_opaque = True
