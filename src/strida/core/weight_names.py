"""The names of the copies that a merged weight is split into: `w#1of2` and `w#2of2` for `w`.

Each name tells all the others, so a checkpoint that has `w` can be loaded without the model.
"""

import re

COPY_NAME = re.compile(r"(.+)#\d+of(\d{1,5})")


def copy_names(source: str, count: int) -> list[str]:
    return [f"{source}#{n + 1}of{count}" for n in range(count)]


def source_of(name: str) -> str | None:
    """The name of the weight that this is a copy of, if it is one."""
    return match[1] if (match := COPY_NAME.fullmatch(name)) else None


def all_copies(name: str) -> list[str]:
    """The names of all copies of the same weight, if this is one of them."""
    return copy_names(match[1], int(match[2])) if (match := COPY_NAME.fullmatch(name)) else []
