"""The median and the mode of a few vectors, by sorting networks in registers.

Dead code elimination prunes the comparisons that the result does not need. Equal statements are
built only once, so windows that have rows in common share their work.
"""

import functools
from collections.abc import Sequence

from strida.kernel.lang.types import BOOL, Type
from strida.kernel.lang.values import Expr, constant, maximum, minimum, where

Line = list[Expr]


def lower(a: Expr, b: Expr) -> Expr:
    """The minimum in one instruction, which may drop a NaN. Callers check for NaN separately."""
    return where(a < b, a, b) if a.type.is_float else minimum(a, b)


def higher(a: Expr, b: Expr) -> Expr:
    return where(b > a, b, a) if a.type.is_float else maximum(a, b)


def in_order(a: Expr, b: Expr) -> Line:
    """The compare-exchange step of a sorting network."""
    low = lower(a, b)
    # At 512 bits, Intel's processors have one port for a maximum, and two for a three-way XOR.
    has_spare_port = a.type.bytes == 64 and not a.type.is_float
    return [low, a ^ b ^ low if has_spare_port else higher(a, b)]


def merged(a: Line, b: Line) -> Line:
    """Batcher's odd-even merge of two sorted lines, of any lengths."""
    if not a or not b:
        return a + b
    if len(a) == len(b) == 1:
        return in_order(a[0], b[0])
    evens, odds = merged(a[::2], b[::2]), merged(a[1::2], b[1::2])
    pairs = min(len(evens) - 1, len(odds))
    middle = [value for n in range(pairs) for value in in_order(odds[n], evens[n + 1])]
    return [evens[0], *middle, *odds[pairs:], *evens[pairs + 1 :]]


def sorted_rows(rows: Sequence[Line]) -> Line:
    """All the rows' values, merged into one sorted line."""
    if len(rows) == 1 and len(rows[0]) > 1:
        rows = [[value] for value in rows[0]]
    if len(rows) <= 1:
        return rows[0] if rows else []
    return merged(sorted_rows(rows[: len(rows) // 2]), sorted_rows(rows[len(rows) // 2 :]))


def median(rows: Sequence[Line]) -> Expr:
    """The lower median of all the rows' values."""
    return ranked(rows, (sum(map(len, rows)) - 1) // 2)


def ranked(rows: Sequence[Line], rank: int) -> Expr:
    """The value that has this many before it, among all the rows' values in order.

    The last row is not merged with the others, so it should be the one that the neighbouring window
    does not share.
    """
    a, b, count = sorted_rows(rows[:-1]), sorted_rows(rows[-1:]), rank + 1
    # Take `count` values from the low ends of a and b, in every possible split. The result is the
    # smallest of those selections' maxima.
    splits = range(max(count - len(a), 0), min(count, len(b)) + 1)
    tops = [functools.reduce(higher, a[: count - n][-1:] + b[:n][-1:]) for n in splits]
    return functools.reduce(lower, tops)


def balanced(elements: Line, are_present: Line) -> Line:
    """Replace missing elements by the type's lowest and highest values, alternately.

    This leaves the lower median of the present elements in the middle.
    """
    type, filled = elements[0].type, []
    is_low = constant(len(elements) % 2 == 1, BOOL.vector(type.lanes))
    for element, is_present in zip(elements, are_present, strict=True):
        filled.append(
            where(is_present, element, where(is_low, constant(type.lowest, type), type.highest))
        )
        is_low = is_low if is_present.known else is_low ^ ~is_present
    return filled


def mode(elements: Line, are_present: Line) -> Expr:
    """The most frequent of the present elements, or the smallest of several."""
    type = elements[0].type
    zero = constant(0, Type("int", type.bits, type.lanes))
    count = sum((where(is_present, zero + 1, 0) for is_present in are_present), zero)
    line = sorted_rows(
        [[where(*pair, type.highest) for pair in zip(are_present, elements, strict=True)]]
    )
    best, longest, length = line[0], zero, zero
    for place in range(1, len(line)):
        length = where(line[place] == line[place - 1], length + 1, 0)
        wins = (length > longest) & (count > place)
        best, longest = where(wins, line[place], best), where(wins, length, longest)
    return best
