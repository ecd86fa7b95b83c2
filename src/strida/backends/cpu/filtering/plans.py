"""Picks the schedule of a filter, and the size of its tiles."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.filtering import histograms, ordinals, stages, tiles
from strida.backends.cpu.filtering.grid import Grid, pitches_of
from strida.backends.cpu.filtering.networks import Network
from strida.core import dtypes
from strida.core.rounding import CACHE_LINE, ceil_div, power_of_two_from, round_up
from strida.core.spec import Shape, Strided
from strida.kernel.lang.calling import Launch, lay_out_scratch
from strida.kernel.lang.types import FLOAT32, FLOAT64, INT16, INT64, Type
from strida.kernel.lib.window.parameters import Parameter, nodata_of, parameter_sizes
from strida.ops.filtering import Filtering, Window
from strida.ops.pooling.attributes import Pooling

TILE_BYTES, ROW_BYTES = 320 * 2**10, 8192  # All of a tile's planes, and a row of one.
MOST_CHUNKS, FEWEST_TILES, SMALLEST_TILE_BYTES = 1024, 8, 16 * 2**10
SMALLEST_TABLE = 256
LARGEST_EXACT_FLOAT32 = 2**24
# By the bits of an element, since a network's cost is shared among its lanes.
MOST_NETWORK_TAPS = {8: 81, 16: 81, 32: 49, 64: 27}
MOST_TAPS_IN_TALL_GROUPS, PAIR, TALL_GROUP = 9, 2, 4
HISTOGRAM_COLUMNS = 256


class _Plan(NamedTuple):
    schedule: tiles.Schedule
    grid: Grid
    tile: Shape
    pitches: Shape
    staged: int  # Elements of scratch memory for the tile, and for what a schedule makes of it.
    sizes: dict[str, int]
    rooms: dict[str, int]
    can_read_in_place: bool = False


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], filtering: Filtering
) -> list[Launch]:
    (x,), (y,) = inputs, outputs
    computed = _computed_type(Type.of(x.dtype), Type.of(y.dtype), filtering)
    choose = _rank_plan if filtering.reducer == "rank" else _stages_plan
    chosen = choose(x, y, filtering, computed.vector(target.vector_bits // computed.bits))
    return [_launch(chosen, x, y, filtering, computed)]


def plan_median_pooling(x: Strided, y: Strided, pooling: Pooling) -> list[Launch]:
    """For wide windows at every element, whose neighbours share most of their taps."""
    shape, before, geometry = [1] * len(x.shape), [0] * len(x.shape), pooling.geometry(x.shape)
    for axis, windows in zip(geometry.axes, geometry.windows, strict=True):
        shape[axis], before[axis] = int(windows.window), int(windows.before)
    window, computed = Window(tuple(shape), tuple(before)), Type.of(x.dtype).computed
    filtering = Filtering("rank", (window,), ("constant",) * len(shape), 0, x.dtype)
    launch = _launch(_sliding_plan(x, y, filtering, computed), x, y, filtering, computed)
    config = launch.config._replace(is_pooling=True, nodata=nodata_of(pooling, x.dtype))
    return [launch._replace(config=config, sizes=launch.sizes | parameter_sizes(pooling, x.dtype))]


def _launch(chosen: _Plan, x: Strided, y: Strided, filtering: Filtering, computed: Type) -> Launch:
    schedule, grid, tile, pitches, staged, sizes, rooms, can_read_in_place = chosen
    x_type, y_type = Type.of(x.dtype), Type.of(y.dtype)
    is_dense = grid.row.x_stride == 1, grid.row.y_stride == 1
    reads_in_place = can_read_in_place and is_dense[0] and x_type == computed
    config = tiles.Config(schedule, len(tile), x_type, computed, y_type, is_dense, reads_in_place)
    count = math.prod(ceil_div(axis.size, n) for axis, n in zip(grid.axes, tile, strict=True))
    cval = dtypes.held_as(filtering.cval, x.dtype, "cval") if filtering.selects else filtering.cval
    sizes |= tiles.sizes_of(grid, tile, pitches) | Parameter("cval", computed).sizes(cval)
    sizes |= {"tiles": count, "chunks": min(count, MOST_CHUNKS), "rank": filtering.rank}
    # Pooling may pad both ends of a row by nearly a window.
    borders = 2 * grid.row.halo * INT64.bytes
    rooms |= {"staged": staged * computed.bytes + CACHE_LINE, "borders": borders}
    scratch_bytes = lay_out_scratch(sizes, **rooms)
    return Launch(tiles.generate, config, sizes, sizes["chunks"], scratch_bytes)


def _computed_type(x: Type, y: Type, filtering: Filtering) -> Type:
    if filtering.selects:
        return x.computed
    if y.is_float:
        is_narrow = x.computed == FLOAT32 or x.bits <= 16
        return FLOAT32 if y.computed == FLOAT32 and is_narrow else FLOAT64
    if x.is_float or max(x.bits, y.bits) > 16 or not filtering.is_linear:
        return FLOAT64
    # Then whole weights, and means, still give exact results.
    gain = max(sum(map(abs, w.weights)) if w.weights else w.taps for w in filtering.windows)
    largest = max(x.highest, y.highest, abs(filtering.cval)) + 1
    return FLOAT32 if largest * gain <= LARGEST_EXACT_FLOAT32 else FLOAT64


def _as_table(name: str, numbers: list[int]) -> dict[str, int]:
    """Its length is part of the kernel, so it is one of a few."""
    capacity = max(power_of_two_from(len(numbers)), SMALLEST_TABLE)
    return {
        f"{name} {n}": x for n, x in itertools.zip_longest(range(capacity), numbers, fillvalue=0)
    }


def _vector_tile(grid: Grid, vector: Type, grain: Shape, planes: int) -> tuple[Shape, Shape, int]:
    """A tile, the pitches of its planes, and the elements in one."""
    itemsize, total = vector.bits // 8, math.prod(axis.size for axis in grid.axes)
    wanted = min(TILE_BYTES // planes, max(total * itemsize // FEWEST_TILES, SMALLEST_TILE_BYTES))
    # Large windows need more, or a tile would be all halo.
    least = math.prod(min(axis.size, axis.halo * 2 + 1) + axis.halo for axis in grid.axes)
    tile = grid.tile_within(
        max(wanted // itemsize, min(least, 8 * TILE_BYTES // itemsize)),
        grain,
        ROW_BYTES // itemsize,
    )
    *outer, width = grid.padded(tile)
    # Rows of an odd number of cache lines fall in different sets. A last block may overshoot.
    lines = ceil_div((width + grain[-1]) * itemsize, CACHE_LINE) | 1
    padded = (*outer, lines * CACHE_LINE // itemsize)
    return tile, pitches_of(padded), math.prod(padded)


def _never_darkening(window: Window, bits: int) -> Window:
    """A blur of a flat 255 may add up to 254.99998, which would be truncated to 254.

    So weights that add up to 1, and are not exact, are raised by more than a sum's rounding error.
    """
    weights, info = np.array(window.weights), np.finfo(f"float{bits}")
    if (
        weights.min() < 0
        or abs(weights.sum() - 1) > 1e-12
        or (np.float32(weights) == weights).all()
    ):
        return window
    gain = 1 + float(info.eps) * (2 + math.sqrt(len(weights)) / 2)
    return window._replace(weights=tuple((weights * gain).tolist()))


def _stages_plan(x: Strided, y: Strided, filtering: Filtering, vector: Type) -> _Plan:
    grid = Grid.of(x, y, filtering, has_vectors=True)
    if filtering.reducer == "sum" and not dtypes.is_float(y.dtype):
        windows = tuple(_never_darkening(window, vector.bits) for window in filtering.windows)
        filtering = filtering._replace(windows=windows)
    planned = stages.stages_of(grid, filtering)
    side_by_side = 8 if filtering.is_linear else 4  # Enough to hide the latency of a step.
    side_by_side = side_by_side if grid.row.size >= 2 * side_by_side * vector.lanes else 2
    block, planes = side_by_side * vector.lanes, max(stages.slots_of(planned)) + 1
    tile, pitches, plane = _vector_tile(grid, vector, (*[1] * (len(grid.axes) - 1), block), planes)
    table = _as_table("stages", stages.table_of(planned, grid, pitches, plane, block, vector))
    is_weighted = filtering.windows[0].weights is not None
    schedule = stages.Stages(filtering.reducer, is_weighted, vector.lanes, side_by_side, len(table))
    sizes, in_place = table | {"stages": len(planned)}, stages.can_read_in_place(planned)
    return _Plan(schedule, grid, tile, pitches, plane * planes, sizes, {}, in_place)


def _rank_plan(x: Strided, y: Strided, filtering: Filtering, vector: Type) -> _Plan:
    (window,) = filtering.windows
    if window.taps <= MOST_NETWORK_TAPS[vector.bits]:
        return _network_plan(Grid.of(x, y, filtering, has_vectors=True), filtering, vector)
    return _sliding_plan(x, y, filtering, vector.vector(1))


def _sliding_plan(x: Strided, y: Strided, filtering: Filtering, computed: Type) -> _Plan:
    (window,), grid = filtering.windows, Grid.of(x, y, filtering, has_vectors=False)
    is_rectangle = window.footprint is None and math.prod(grid.shape_of(window)[:-2]) == 1
    if computed.bits == 8 and is_rectangle and window.taps <= histograms.MOST_TAPS:
        return _histograms_plan(grid)
    return _ordinals_plan(grid, filtering, computed)


def _network_plan(grid: Grid, filtering: Filtering, vector: Type) -> _Plan:
    (window,) = filtering.windows
    places = sorted(map(tuple, grid.places(window).tolist()), key=lambda place: place[-2])
    lines = tuple(tuple(line) for _, line in itertools.groupby(places, lambda place: place[-2]))
    group = TALL_GROUP if window.taps <= MOST_TAPS_IN_TALL_GROUPS else PAIR
    shares_lines = window.footprint is None and len(lines) > 1
    schedule = Network(lines, filtering.rank, vector.lanes, group if shares_lines else 1)
    tile, pitches, plane = _vector_tile(grid, vector, schedule.grain(len(grid.axes)), 1)
    return _Plan(schedule, grid, tile, pitches, plane, {}, {}, can_read_in_place=True)


def _even_tile(grid: Grid, wanted: Sequence[int]) -> Shape:
    pairs = zip(grid.axes, wanted, strict=True)
    return tuple(ceil_div(axis.size, ceil_div(axis.size, size)) for axis, size in pairs)


def _histograms_plan(grid: Grid) -> _Plan:
    """A tile begins by counting its halo, and its columns should stay in the cache."""
    *outer, rows, row = grid.axes
    wanted = [*[1] * len(outer), max(8 * rows.halo, 64), max(4 * row.halo, HISTOGRAM_COLUMNS)]
    padded = grid.padded(tile := _even_tile(grid, wanted))
    rooms = {"columns": padded[-1] * histograms.COUNTS * INT16.bytes}
    return _Plan(
        histograms.Histograms(), grid, tile, pitches_of(padded), math.prod(padded), {}, rooms
    )


def _ordinals_plan(grid: Grid, filtering: Filtering, computed: Type) -> _Plan:
    """A larger tile sorts less of its halo twice, but a window's ordinals lie further apart."""
    wanted = [max(axis.halo * 3 // 2, 8) if axis.halo else 1 for axis in grid.axes]
    wanted[-1] = max(4 * grid.row.halo, 32)
    *outer, width = grid.padded(tile := _even_tile(grid, wanted))
    padded = (*outer, width + 1)  # So that a run does not go on into the next row.
    pitches, elements = pitches_of(padded), round_up(math.prod(padded), CACHE_LINE)
    table = _as_table("runs", ordinals.table_of(grid.places(filtering.windows[0]) @ pitches))
    rooms = ordinals.rooms_of(elements, computed)
    return _Plan(ordinals.Ordinals(len(table)), grid, tile, pitches, elements, table, rooms)
