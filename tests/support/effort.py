"""How many random problems a seeded test draws. Each one compiles a kernel."""

import math
import os

# `make check` lowers it, and `make fuzz` raises it.
EFFORT = float(os.environ.get("STRIDA_TEST_EFFORT", "1"))


def draws(count, first=0):
    """The seeds of this many problems, at the usual effort."""
    return range(first, first + math.ceil(count * EFFORT))
