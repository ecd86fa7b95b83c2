"""Limits on what a file or a graph may ask for. Each lies far above real use."""

import math

from strida.core import settings
from strida.core.errors import ModelError, ShapeError
from strida.core.spec import Spec

MOST_AXES = 64  # As in NumPy.
MOST_BYTES = 2**56  # Of one array. Offsets into it then cannot overflow.
MOST_SCAN_STEPS = MOST_BYTES  # Where no scanned array bounds them.
MOST_ONNX_BYTES = 2**31 - 1  # Protobuf's limit on one file.
MOST_NODES = 10**6  # With every function written out.
MOST_NESTING = 32  # Of functions and subgraphs.
MOST_ITERATIONS = 10**6  # Of one loop, unless STRIDA_MAX_TURNS says otherwise.


def check_array(spec: Spec) -> None:
    """Refuse an array past the limits. Empty axes count as if they had one element."""
    if spec.ndim > MOST_AXES:
        raise ShapeError(f"an array has {spec.ndim} axes, and the limit is {MOST_AXES}")
    if math.prod([size or 1 for size in spec.shape]) * spec.dtype.itemsize > MOST_BYTES:
        raise ShapeError(f"an array of {spec} is past the limit of 2**56 bytes")


def most_iterations() -> int:
    return settings.whole_number("STRIDA_MAX_TURNS", MOST_ITERATIONS, least=1)


def too_many_iterations() -> ModelError:
    return ModelError(
        f"a loop has more than {most_iterations():,} turns; STRIDA_MAX_TURNS raises that limit"
    )
