"""Rounding whole numbers up."""

CACHE_LINE = 64  # In bytes. Buffers start at multiples of it, which suits the widest vectors too.


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
