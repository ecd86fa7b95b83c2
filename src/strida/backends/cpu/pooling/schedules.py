"""Picks the forward schedule for a workload."""

from collections.abc import Iterable

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.pooling.channels import Channels
from strida.backends.cpu.pooling.columns import Columns
from strida.backends.cpu.pooling.reduction import ForwardSchedule, Workload
from strida.backends.cpu.pooling.ring import Ring
from strida.backends.cpu.pooling.row_layout import MOST_CHANNELS, RowLayout
from strida.backends.cpu.pooling.rows import Rows
from strida.backends.cpu.pooling.running import Running
from strida.backends.cpu.pooling.spans import Spans
from strida.kernel.lang.types import Type
from strida.kernel.lib.window.axis import MUCH_OVERLAP
from strida.kernel.lib.window.nest import WindowNest
from strida.kernel.lib.window.reducer import Reducer

# From this many rows per step along h, running reductions beat reading each row again.
TALL_WINDOW = 12
TALL_WINDOW_WITHOUT_SHARING = 7
TALL_WINDOW_ON_SHORT_ROWS = 17


def workload_of(
    target: Target, nest: WindowNest, reducer: Reducer, types: Iterable[Type]
) -> Workload:
    """The workload. `types` are those that the kernel computes with, beside the reducer's."""
    lanes = target.vector_bits // max(type.computed.bits for type in (*types, *reducer.fields))
    # Every other pixel of a photo cannot be loaded by whole vectors. Where windows overlap much, it
    # is still far quicker to gather each channel's elements once than to reduce pixel by pixel.
    is_uneven = 1 < nest.inputs.c <= MOST_CHANNELS and RowLayout.of(nest, MOST_CHANNELS * 2) is None
    if is_uneven and nest.overlap >= MUCH_OVERLAP**2:
        nest = nest.with_channels_as_planes()
    return Workload(target, nest, reducer, lanes)


def choose(workload: Workload) -> ForwardSchedule:
    rows, running = Rows.choose(workload), Running.choose(workload)
    if rows and running and running.runs_along_h:
        h = workload.nest.windows.h
        return running if h.window >= _tall_window(rows) * h.stride else rows
    return (
        rows
        or running
        or Ring.around_spans(workload)
        or Columns.choose(workload)
        or Spans.choose(workload)
        or Ring.around(Channels.choose(workload), workload)
    )


def _tall_window(rows: Rows) -> int:
    if rows.block.is_whole_row:
        return TALL_WINDOW_ON_SHORT_ROWS
    return TALL_WINDOW if rows.group > 1 else TALL_WINDOW_WITHOUT_SHARING
