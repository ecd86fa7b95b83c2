"""Lets one large unit of work use the threads that would otherwise wait for it."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, wait
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

# The helpers' own threads do not see it, so they never wait for each other.
_HELPERS: ContextVar[Executor | None] = ContextVar("helpers", default=None)


@contextmanager
def helped_by(executor: Executor) -> Iterator[None]:
    token = _HELPERS.set(executor)
    try:
        yield
    finally:
        _HELPERS.reset(token)


def shared_map(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """`map`, on the helpers if this thread has any. None of them is still at work afterwards."""
    if (executor := _HELPERS.get()) is None:
        return list(map(function, items))
    futures = [executor.submit(function, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])
