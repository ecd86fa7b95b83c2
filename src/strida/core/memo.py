"""`functools.lru_cache` for the programs of eager calls, which `sd.clear_caches` must find.

A hit costs less than one in a `Cache`, and a tiny call does little else.
"""

import functools
from collections.abc import Callable
from typing import TypeVar

R = TypeVar("R")

_clearers: list[Callable[[], None]] = []


def memoized(most: int, typed: bool = False) -> Callable[[Callable[..., R]], Callable[..., R]]:
    """An LRU cache that `clear_all` empties. It is never freed, so use it at module level only."""

    def decorate(function: Callable[..., R]) -> Callable[..., R]:
        cached = functools.lru_cache(most, typed)(function)
        _clearers.append(cached.cache_clear)
        return cached

    return decorate


def clear_all() -> None:
    for clear in _clearers:
        clear()
