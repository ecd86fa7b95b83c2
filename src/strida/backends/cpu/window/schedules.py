"""The table that picks a forward schedule."""

from collections.abc import Iterable

from strida.backends.cpu.target import Target
from strida.backends.cpu.window.channels import Channels
from strida.backends.cpu.window.fold import Problem, Schedule
from strida.backends.cpu.window.rows import Rows
from strida.backends.cpu.window.scan import Scan
from strida.backends.cpu.window.spans import Spans
from strida.kernel.types import Type

# From this many rows per step along h, running folds beat reading each row again.
TALL_WINDOW = 12


def lanes_for(target: Target, types: Iterable[Type]) -> int:
    return target.vector_bits // max(type.computed.bits for type in types)


def choose(problem: Problem) -> Schedule:
    rows, scan = Rows.choose(problem), Scan.choose(problem)
    if rows and scan and scan.runs_along_h and not rows.block.is_whole_row:
        h = problem.nest.windows.h
        return scan if h.window >= TALL_WINDOW * h.stride else rows
    return rows or scan or Spans.choose(problem) or Channels.choose(problem)
