"""Backward schedules for windows that overlap much. Their cost does not grow with the window.

All end by sum-pooling scratch memory into dx, for which they use a forward schedule.
"""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.pooling import schedules
from strida.backends.cpu.pooling.backward.schedule import BackwardPass, BackwardSchedule
from strida.backends.cpu.pooling.index_space import IndexSpace
from strida.backends.cpu.pooling.reduction import ForwardSchedule, WindowReduction, Workload
from strida.backends.cpu.pooling.scratch import MARGIN, ScratchView, StateBuffer, dense_strides
from strida.backends.cpu.pooling.tiles import Box
from strida.backends.cpu.pooling.views import WindowSpot
from strida.core.dims import smaller
from strida.core.window import Windows
from strida.kernel.lang.control import loop, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import FLOAT64, INT32, INT64, Type
from strida.kernel.lang.values import Expr, constant, maximum, where
from strida.kernel.lib.window.axis import AxisConfig
from strida.kernel.lib.window.gradients import Gradient, InputElements, ToFirst
from strida.kernel.lib.window.nest import Six, WindowNest
from strida.kernel.lib.window.reducer import State
from strida.kernel.lib.window.sums import Sum

# From this many windows over an element, one scalar update for each window is quicker than having
# each element visit its windows.
SCATTERED_OVERLAP = 16
# From this many, a sum pooling at stride 1 is quicker than that too.
UPSAMPLED_OVERLAP = 20
# Its box holds hundreds of windows, so larger ones would take too much scratch memory.
LARGEST_UPSAMPLED_WINDOW = 2**13
PREFIX = "pooled "


@dataclass(frozen=True)
class _ByPooling(BackwardSchedule):
    schedule: ForwardSchedule
    axes: Six[AxisConfig]

    @staticmethod
    @abstractmethod
    def _pooling(windows: Windows) -> Windows:
        """The windows along one axis that sum scratch memory into dx."""

    @classmethod
    def _nest(cls, nest: WindowNest) -> WindowNest:
        """The nest of that sum pooling. Its first array is the scratch memory, with dense rows."""
        scratch = Six(0, 0, 0, 0, nest.inputs.c, 1)
        return WindowNest(
            Six(*map(cls._pooling, nest.windows)), nest.weights, (scratch, *nest.strides)
        )

    @classmethod
    def _of(cls, workload: Workload, gradient: Gradient) -> Self:
        nest, summing = cls._nest(workload.nest), Sum(gradient.total, gradient.total)
        return cls(schedules.choose(workload._replace(nest=nest, reducer=summing)), nest.configs)

    def steps(self, nest: WindowNest) -> list[int]:
        return self.schedule.steps(self._nest(nest))[1:]

    def grain(self, nest: WindowNest) -> Six[int]:
        return self.schedule.grain(self._nest(nest))

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        nest, widest = self._nest(workload.nest), Sum(FLOAT64, FLOAT64)
        nbytes, sizes = self.schedule.scratch(workload._replace(nest=nest, reducer=widest), tile)
        return nbytes, {PREFIX + name: size for name, size in (sizes | nest.sizes()).items()}

    def _share(self, gradient: Gradient, pooled: Expr, values: Expr) -> Expr:
        """The sum of these elements' shares, from what the sum pooling gave."""
        return pooled

    def _pool(
        self, backward: BackwardPass, box: Box, source: ScratchView, scratch: Pointer
    ) -> None:
        def store(spot: WindowSpot, results: State) -> None:
            values = backward.values(spot)
            backward.store(spot, self._share(backward.gradient, results[0], values), values)

        space = IndexSpace(backward.space.arguments, self.axes, PREFIX)
        summing = Sum(backward.gradient.total, backward.gradient.total)
        self.schedule.emit(
            WindowReduction(backward.target, space, summing, source, store, scratch, False), box
        )


@dataclass(frozen=True)
class Mirrored(_ByPooling):
    """For sums and means at stride 1, where dx is a sum pooling of the windows' saved states."""

    @classmethod
    def choose(cls, workload: Workload, gradient: Gradient) -> "Mirrored | None":
        slides = all(w.stride == w.dilation == 1 and not w.adaptive for w in workload.nest.windows)
        return cls._of(workload, gradient) if slides and gradient.is_linear else None

    @staticmethod
    def _pooling(windows: Windows) -> Windows:
        before = windows.window - 1 - windows.before
        return Windows(windows.outputs, windows.size, windows.window, 1, 1, before, windows.window)

    def _share(self, gradient: Gradient, pooled: Expr, values: Expr) -> Expr:
        return _linear_share(gradient, pooled, values)

    def emit(self, backward: BackwardPass, box: Box) -> None:
        self._pool(backward, box, backward.saved_states[0], backward.scratch)


@dataclass(frozen=True)
class Upsampled(_ByPooling):
    """For sums over windows at any stride, as a transposed convolution does it.

    Each saved state is put at its window's last tap, in a box of zeros that covers the tile and a
    halo after it. Then dx is a sum pooling of that box at stride 1.

    Those zeros are negative, and no state is. So a sum of -0.0 marks an element under no window,
    whose gradient is zero even if it is infinite or NaN itself.
    """

    @classmethod
    def choose(
        cls, workload: Workload, gradient: Gradient, repeats_rows: bool
    ) -> "Upsampled | None":
        """`repeats_rows` says that its rival would work out only about one row in each stride."""
        nest = workload.nest
        slides = all(c.kind in ("absent", "sliding") and c.dilation == 1 for c in nest.configs)
        if not gradient.is_linear or not slides or nest.volume > LARGEST_UPSAMPLED_WINDOW:
            return None
        rows = nest.windows.d.stride * nest.windows.h.stride if repeats_rows else 1
        return cls._of(workload, gradient) if nest.overlap >= UPSAMPLED_OVERLAP * rows else None

    @staticmethod
    def _pooling(windows: Windows) -> Windows:
        return Windows(windows.size + windows.window - 1, windows.size, windows.window)

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        pairs = zip(workload.nest.windows, tile, strict=True)
        extents = Six(*(elements + w.window - 1 for w, elements in pairs))
        nbytes, sizes = super().scratch(workload, tile)
        sizes |= {f"totals.{axis}": n for axis, n in dense_strides(extents)._asdict().items()}
        sizes["totals"] = math.prod(extents)
        return nbytes + StateBuffer.bytes([FLOAT64], sizes["totals"] + 2 * MARGIN), sizes

    def _share(self, gradient: Gradient, pooled: Expr, values: Expr) -> Expr:
        bits = pooled.bits_as(Type("int", pooled.type.bits))
        return where(bits == bits.type.lowest, 0, _linear_share(gradient, pooled, values))

    def emit(self, backward: BackwardPass, box: Box) -> None:
        space, buffer = backward.space, _zeros(backward, -0.0)
        strides = Six(*(space.size(f"totals.{axis}") for axis in Six._fields))
        totals = ScratchView.of(backward.target, buffer.fields[0], strides, box.start)
        with space.windows_over(box).each_element() as window:
            pairs = zip(space.axes, window, strict=True)
            last = Six(*(axis.start(n) + axis.window - 1 for axis, n in pairs))
            (state,) = backward.saved_state(WindowSpot(window, Lanes(1)))
            totals.store(WindowSpot(last, Lanes(1)), where(state == 0, 0, state))
        self._pool(backward, box, totals, buffer.end)


@dataclass(frozen=True)
class Scattered(_ByPooling):
    """Each window adds its dy to its argmax, in a box of totals that covers the tile and its halo.

    The elements' indices are defined to be their offsets in that box.
    """

    @classmethod
    def choose(cls, workload: Workload, gradient: Gradient) -> "Scattered | None":
        nest = workload.nest
        offsets_fit = math.prod(nest.inputs[2:]) < INT32.highest // 2 and nest.is_row_major
        slides = not any(w.adaptive for w in nest.windows)
        is_worthwhile = isinstance(gradient, ToFirst) and nest.overlap >= SCATTERED_OVERLAP
        return cls._of(workload, gradient) if is_worthwhile and slides and offsets_fit else None

    @staticmethod
    def _pooling(windows: Windows) -> Windows:
        return Windows(windows.size, windows.size, 1)

    def scratch(self, workload: Workload, tile: Six[int]) -> tuple[int, dict[str, int]]:
        pairs = zip(workload.nest.windows, tile, strict=True)
        extents = Six(*(smaller(elements + 2 * (w.extent - 1), w.size) for w, elements in pairs))
        nbytes, sizes = super().scratch(workload, tile)
        strides = dense_strides(extents)._asdict()
        # These replace the nest's own weights, in the forward pass as well, so that an argmax is an
        # offset into the totals. They keep the elements in the same order, so ties break alike.
        sizes |= {f"{axis}.weight": stride for axis, stride in strides.items()}
        sizes["totals"] = math.prod(extents)
        return nbytes + StateBuffer.bytes([FLOAT64], sizes["totals"] + 2 * MARGIN), sizes

    def emit(self, backward: BackwardPass, box: Box) -> None:
        space, buffer = backward.space, _zeros(backward, 0.0)
        pairs = zip(space.axes, box.start, strict=True)
        corner = Six(*(maximum(start - axis.extent + 1, 0) for axis, start in pairs))
        totals = ScratchView.of(backward.target, buffer.fields[0], space.weights, corner)
        self._scatter(backward, space.windows_over(box), totals)
        self._pool(backward, box, totals, buffer.end)

    def _scatter(self, backward: BackwardPass, windows: Box, totals: ScratchView) -> None:
        """Add each window's dy to the total at its argmax.

        Planes and channels are the inner loops, because neighbouring windows often share an argmax,
        and each update would wait for the one before.
        """
        start, stop, zero = windows.start, windows.stop, constant(0)
        with loop(start.outer, stop.outer) as outer, loop(start.d, stop.d) as d:
            with loop(start.h, stop.h) as h, loop(start.w, stop.w) as w:
                with loop(start.plane, stop.plane) as plane, loop(start.c, stop.c) as c:
                    index, dy = backward.saved_state(
                        WindowSpot(Six(outer, plane, d, h, w, c), Lanes(1))
                    )
                    origin = totals.pointer(
                        WindowSpot(Six(outer, plane, zero, zero, zero, c), Lanes(1))
                    )
                    winner = origin + index.to(INT64)
                    with when(backward.gradient.nodata is None or index < INT32.highest // 2):
                        winner.store(winner.load() + dy)


def _linear_share(gradient: Gradient, pooled: Expr, values: Expr) -> Expr:
    elements = InputElements(values, lambda type: constant(0, type))  # No such rule reads indices.
    return gradient.share((pooled,), elements).amount


def _zeros(backward: BackwardPass, zero: float) -> StateBuffer:
    """A box of as many zeros as the size "totals", with its margins."""
    count, type = backward.space.size("totals"), backward.gradient.total
    buffer = StateBuffer(backward.scratch, [type], count + 2 * MARGIN)
    lanes = backward.target.vector_bits // type.bits
    with loop(0, count, lanes) as offset:
        buffer.store(MARGIN, offset, (constant(zero, type.vector(lanes)),))
    return buffer
