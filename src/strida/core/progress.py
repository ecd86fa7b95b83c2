"""Lets a front end follow the compiling that happens far below it."""

from collections.abc import Iterable, Iterator, Sequence
from contextvars import ContextVar
from typing import Protocol, TypeVar

T = TypeVar("T")


class Listener(Protocol):
    def expect(self, launches: int) -> None: ...

    def advance(self) -> None: ...


LISTENER: ContextVar[Listener | None] = ContextVar("listener", default=None)


def tracked(launches: Sequence[T]) -> Iterable[T]:
    listener = LISTENER.get()
    return launches if listener is None else _reported(launches, listener)


def _reported(launches: Sequence[T], listener: Listener) -> Iterator[T]:
    listener.expect(len(launches))
    for launch in launches:
        yield launch
        listener.advance()
