"""The schedule for windows that overlap much along one axis, around `Channels` or `Spans`.

A *slice* is one element along that axis, reduced along the other two. An inner schedule reduces
each slice once, into a ring buffer, and a window combines the slices under it. The inner schedule
may be a ring itself, so windows share their work along any of d, h and w.

A long window does not read all its slices. As in van Herk and Gil-Werman, it combines a suffix of
an earlier window with a running prefix of the slices that have come since.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from strida.backends.cpu.pooling.channels import ChannelBlocks, Channels
from strida.backends.cpu.pooling.reduction import ForwardSchedule, WindowReduction, Workload
from strida.backends.cpu.pooling.scratch import StateBuffer
from strida.backends.cpu.pooling.spans import Spans
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.dims import larger, smaller
from strida.core.rounding import ceil_div, power_of_two_from, round_up
from strida.core.window import Windows
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.values import Expr, Index, constant, maximum, minimum
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import State

POOLED_AXES = ("w", "h", "d")  # From the innermost.
# Costs in loads, for each vector of a slice: to store it, and to keep a suffix and a prefix.
STORE_COST = 1
RUNNING_COST = 6
LOOP_COST = 12  # Of starting a pass over a slice.
SPAN_COST = 16  # Of a reduction across the lanes, and of the scalar steps that follow it.
WINDOWS_PER_TILE = 8
SHORTEST_ROW = 64
# A box is taken in strips, whose rings are about this large, and never above the second figure.
RING_BYTES = 64 * 2**10
LARGEST_RING_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Ring(ForwardSchedule):
    axis: str
    inner: ForwardSchedule
    blocks: ChannelBlocks  # Of the results.
    is_running: bool

    @classmethod
    def around(cls, channels: Channels, workload: Workload) -> ForwardSchedule:
        """The schedule inside the rings that cost least, which may be none."""
        shared = [axis for axis in POOLED_AXES if _overlaps(workload, axis)]
        options = [
            axes
            for count in range(len(shared) + 1)
            for axes in itertools.combinations(shared, count)
            if _least_bytes(workload, axes, channels.blocks) <= LARGEST_RING_BYTES
        ]
        schedule: ForwardSchedule = channels
        for axis in min(options, key=lambda axes: _cost(workload, axes)) if shared else ():
            schedule = cls._of(axis, schedule, channels.blocks, workload)
        return schedule

    @classmethod
    def around_spans(cls, workload: Workload) -> "Ring | None":
        """For large strides along w, if windows overlap so much along h that it beats `Columns`."""
        spans, h, w = Spans.choose(workload), workload.nest.windows.h, workload.nest.windows.w
        if (
            spans is None
            or workload.nest.configs.w.kind != "sliding"
            or not _overlaps(workload, "h")
        ):
            return None
        channels = spans.layout.channels
        blocks = ChannelBlocks.of(channels, power_of_two_from(channels))
        shared = h.stride * (w.window + SPAN_COST * spans.pixels)
        if (
            shared >= h.window * w.stride
            or _least_bytes(workload, ["h"], blocks) > LARGEST_RING_BYTES
        ):
            return None
        return cls._of("h", spans, blocks, workload)

    @classmethod
    def _of(
        cls, axis: str, inner: ForwardSchedule, blocks: ChannelBlocks, workload: Workload
    ) -> "Ring":
        windows, cost = (
            getattr(workload.nest.windows, axis),
            RUNNING_COST + _overhead(workload, axis),
        )
        return cls(axis, inner, blocks, windows.window > cost * windows.stride)

    @property
    def inside(self) -> tuple[str, ...]:
        """The axes that a slice extends along, from the innermost."""
        return Six._fields[: Six._fields.index(self.axis) : -1]

    def steps(self, nest: WindowNest) -> list[int]:
        return self.inner.steps(nest)

    def grain(self, nest: WindowNest) -> Six[int]:
        grain = self.inner.grain(nest)._replace(
            **{self.axis: _grain(getattr(nest.windows, self.axis))}
        )
        # Tiles of a gradient repeat the windows that they share, so short rows are left whole.
        is_shared = (
            nest.configs.w.kind == "sliding" and nest.windows.w.window > nest.windows.w.stride
        )
        return grain._replace(w=larger(grain.w, SHORTEST_ROW)) if is_shared else grain

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        fields = workload.reducer.fields
        slots = power_of_two_from(getattr(workload.nest.windows, self.axis).window)
        room = RING_BYTES // (slots * sum(field.bytes for field in fields))
        strip = self._strip(self.inner.grain(workload.nest), tile, room)
        lanes = self.blocks.lanes
        pixels = math.prod(strip[axis] for axis in self.inside[1:])
        # An odd number of vectors, so that the slots do not all fall into the same sets of a cache.
        slot = round_up(pixels * larger(strip["c"], lanes), 2 * lanes) + lanes
        nbytes, sizes = self.inner.scratch(workload, tile._replace(**strip))
        own = strip | {"slots": slots, "slot": slot}
        sizes |= {f"ring {self.axis}.{name}": size for name, size in own.items()}
        # The prefix has a slot after the ring's.
        return nbytes + StateBuffer.bytes(fields, (slots + 1) * slot), sizes

    def _strip(self, grain: Six[int], tile: Six[int], room: int) -> dict[str, int]:
        """The extents of a slice of about `room` lanes, and of one grain at least."""
        strip = {axis: getattr(grain, axis) for axis in self.inside}
        for axis in self.inside:
            grains = larger(room // math.prod(strip.values()), 1)
            strip[axis] = smaller(grains * strip[axis], getattr(tile, axis))
        return strip

    def emit(self, reduction: WindowReduction, box: Box) -> None:
        with self._each_strip(reduction, box) as strip:
            slices = _Slices(self, reduction, strip)
            with loop(getattr(box.start, self.axis), getattr(box.stop, self.axis)) as window:
                slices.advance_to(window)
                slices.write_results(window)

    @contextmanager
    def _each_strip(self, reduction: WindowReduction, box: Box) -> Iterator[Box]:
        """Loop over boxes that are whole along the ring's axis, and one thick along outer ones."""
        with ExitStack() as loops:
            for axis, start, stop in zip(Six._fields, *box, strict=True):
                if axis == self.axis or (axis == "c" and self.blocks.is_whole):
                    continue
                is_inside = axis in self.inside
                step = reduction.space.size(f"ring {self.axis}.{axis}") if is_inside else 1
                first = loops.enter_context(loop(start, stop, step))
                end = minimum(first + step, stop) if is_inside else first + 1
                # The last block of channels is shifted back, and its strip must hold it.
                first = minimum(first, end - self.blocks.width) if axis == "c" else first
                box = box.along(axis, first, end)
            yield box


def _overlaps(workload: Workload, axis: str) -> bool:
    config, windows = getattr(workload.nest.configs, axis), getattr(workload.nest.windows, axis)
    slides = config.kind == "sliding" and config.dilation == 1
    return bool(workload.reducer.fields) and slides and windows.window > windows.stride


def _grain(windows: Windows) -> int:
    return WINDOWS_PER_TILE * ceil_div(windows.window, windows.stride)


def _cost(workload: Workload, axes: Sequence[str]) -> int:
    """The loads for one window, with rings along these axes, of which the first is innermost."""
    windows = workload.nest.windows._asdict()
    # A window whose length is given at run time counts as long, so that its length picks no kernel.
    taps = (
        windows[axis].window if config.kind == "sliding" else config.window or 2 * RUNNING_COST
        for axis, config in workload.nest.configs._asdict().items()
        if axis not in axes
    )
    cost = workload.reducer.lift_cost * math.prod(taps)
    for axis in axes:
        window, stride = windows[axis].window, windows[axis].stride
        store, running = (each + _overhead(workload, axis) for each in (STORE_COST, RUNNING_COST))
        cost = stride * (cost + store) + min(window, running * stride)
    return cost


def _overhead(workload: Workload, axis: str) -> int:
    """What each vector of a slice costs besides.

    Across w a slice is one pixel, whose few vectors pay for its loops. Across the other axes it is
    long, and the ring spills from the first cache.
    """
    return LOOP_COST // ceil_div(workload.nest.inputs.c, workload.lanes) if axis == "w" else 1


def _least_bytes(workload: Workload, axes: Sequence[str], blocks: ChannelBlocks) -> int:
    """The size of the outermost ring, if its strip is one grain."""
    if not axes:
        return 0
    *inner, outer = (getattr(workload.nest.windows, axis) for axis in axes)
    lanes = power_of_two_from(outer.window) * math.prod(map(_grain, inner)) * blocks.width
    return StateBuffer.bytes(workload.reducer.fields, lanes)


class _Slices:
    """The ring buffer of one strip."""

    def __init__(self, ring: Ring, reduction: WindowReduction, strip: Box) -> None:
        space = reduction.space
        self.ring, self.reduction, self.strip = ring, reduction, strip
        self.axis, self.lanes = getattr(space.axes, ring.axis), ring.blocks.lanes
        self.slots, self.slot = (space.size(f"ring {ring.axis}.{n}") for n in ("slots", "slot"))
        if window := self.axis.config.window:
            self.slots = constant(power_of_two_from(window))
        self.prefix = self.slots * self.slot
        fields = reduction.reducer.fields
        self.buffer = StateBuffer(reduction.scratch, fields, self.prefix + self.slot)
        self.strides, self.length = self._dense_strides()
        outer = space.axes[: Six._fields.index(ring.axis)]
        self.in_order = reduction.is_row_major and all(axis.config.window == 1 for axis in outer)
        # The first slice that is not in the ring yet, and the first that is in no suffix.
        self.unreduced, self.boundary = Variable(0), Variable(0)

    def _dense_strides(self) -> tuple[dict[str, Expr], Expr]:
        """Those of a slice, and its length. Each pixel has room for a whole vector."""
        start, stop, blocks = *self.strip, self.ring.blocks
        length = constant(max(blocks.width, blocks.lanes)) if blocks.is_whole else stop.c - start.c
        strides = {"c": constant(1)}
        for axis in self.ring.inside[1:]:
            strides[axis] = length
            length *= getattr(stop, axis) - getattr(start, axis)
        return strides, length

    def _start_of(self, element: Expr) -> Expr:
        return (element & self.slots - 1) * self.slot

    def _lane_of(self, spot: WindowSpot) -> Index:
        return spot.skip + sum(
            (getattr(spot.position, axis) - getattr(self.strip.start, axis)) * stride
            for axis, stride in self.strides.items()
        )

    def advance_to(self, window: Expr) -> None:
        """Bring the slices under a window into the ring."""
        taps = self.axis.taps(window)
        first, stop = maximum(self.unreduced.get(), taps.first), taps.first + taps.length
        with loop(first, stop) as element:
            self._reduce_slice(element)
        self.unreduced.set(stop)
        if not self.ring.is_running:
            return
        with when(taps.first < self.boundary.get(), likely=True), loop(first, stop) as element:
            self._combine(self.prefix, self._start_of(element))
        with when(taps.first >= self.boundary.get()):
            self._make_suffixes(taps.first, stop)

    def _reduce_slice(self, element: Expr) -> None:
        def store(spot: WindowSpot, state: State) -> None:
            self.buffer.store(self._start_of(element), self._lane_of(spot), state)

        space = self.reduction.space.without_windows_along(self.ring.axis)
        partial = self.reduction.partial(space, store, self.buffer.end)
        self.ring.inner.emit(partial, self.strip.along(self.ring.axis, element, element + 1))

    def _make_suffixes(self, first: Expr, stop: Expr) -> None:
        """Combine each of these slices with all the later ones, and start the prefix afresh."""
        with loop(1, stop - first) as back:
            self._combine(self._start_of(stop - back - 1), self._start_of(stop - back))
        with loop(0, self.length, self.lanes) as lane:
            self.buffer.store(self.prefix, lane, self.reduction.reducer.empty(self.lanes))
        self.boundary.set(stop)

    def _combine(self, own: Expr, later: Expr) -> None:
        with loop(0, self.length, self.lanes) as lane:
            self.buffer.store(own, lane, self._both(own, later, lane))

    def _both(self, earlier: Expr, later: Expr, lane: Index) -> State:
        a, b = (self.buffer.load(start, lane, self.lanes) for start in (earlier, later))
        return self.reduction.reducer.combine(a, b, self.in_order)

    def write_results(self, window: Expr) -> None:
        box, taps = self.strip.along(self.ring.axis, window, window + 1), self.axis.taps(window)
        with box.each_pixel() as pixel, self.ring.blocks.each(box, pixel) as spots:
            lanes = [self._lane_of(spot) for spot in spots]

            def read(element: Expr) -> list[State]:
                return [self.buffer.load(self._start_of(element), n, self.lanes) for n in lanes]

            if self.ring.is_running:
                states = [self._both(self._start_of(taps.first), self.prefix, n) for n in lanes]
            else:
                states = self.reduction.over([taps], read, [self.lanes] * len(lanes), self.in_order)
            for spot, state in zip(spots, states, strict=True):
                self.reduction.write_results(spot, state)
