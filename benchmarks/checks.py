"""A time counts only if the result is right."""

from itertools import zip_longest

import numpy as np
from numpy.typing import ArrayLike

from benchmarks.cases import Case

# Float32 sums of values near 1 differ by about this much when they are added in another order.
SUM_TOLERANCE = 1e-4


class Mismatch(Exception):
    """A contender computed something other than the reference."""


def check_close(what: str, result: ArrayLike, expected: ArrayLike, tolerance: float) -> None:
    result, expected = np.asarray(result), np.asarray(expected)
    if (result.dtype, result.shape) != (expected.dtype, expected.shape):
        raise Mismatch(
            f"{what} gave {result.dtype} {result.shape}, expected {expected.dtype} {expected.shape}"
        )
    difference = np.subtract(result, expected, dtype=np.float32)
    error = np.abs(difference, out=difference).max()
    if not error <= tolerance:  # written this way round so that NaN fails
        raise Mismatch(f"{what} is off by {error:g}, and {tolerance:g} is allowed")


def check_tokens(what: str, tokens: list[int], expected: list[int]) -> None:
    for position, (token, right) in enumerate(zip_longest(tokens, expected, fillvalue="nothing")):
        if token != right:
            raise Mismatch(f"{what} gave {token} as token {position}, expected {right}")


def check_output(who: str, case: Case, y: ArrayLike, expected: ArrayLike) -> None:
    """The memory order is checked too: whoever returns another one has done another job."""
    tolerance = 0 if case.layer.op == "max" else SUM_TOLERANCE
    check_close(f"{case.name}: {who}", y, expected, tolerance)
    if not case.stored(np.asarray(y)).flags.c_contiguous:
        raise Mismatch(f"{case.name}: {who} gave a result that is not {case.order}")


def checked_note(reference: str | None) -> str:
    if reference is None:
        return "Results were NOT checked: no peer was loaded to compare them with."
    return f"Results are checked against {reference}'s."
