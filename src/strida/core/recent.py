"""Small tables that forget their oldest entries."""

from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


def with_entry(table: dict[K, V], key: K, value: V, most: int) -> dict[K, V]:
    """A new table, so that another thread never sees one that is changing."""
    return dict([*list(table.items())[1 - most :], (key, value)])
