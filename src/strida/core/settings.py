"""Settings that come from the environment."""

import os
import time

from strida.core.errors import ArgumentError

DEBUG_TIMINGS = 1
DEBUG_GRAPHS = 2
DEBUG_SOURCE = 3
DEBUG_ASSEMBLY = 4

# The disk cache needs this, but is itself imported only with the first kernel.
IMPORTED_AT = time.time()


def whole_number(name: str, default: int, least: int) -> int:
    text = os.environ.get(name, "").strip()
    if not text:
        return default
    if not text.isdecimal() or int(text) < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, not {text!r}")
    return int(text)


def allows_winograd() -> bool:
    return bool(whole_number("STRIDA_WINOGRAD", 1, least=0))


def debug_level() -> int:
    return whole_number("STRIDA_DEBUG", 0, least=0)
