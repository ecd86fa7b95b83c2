"""How window kernels load and store vectors of their arrays, by coordinates in the nest."""

from typing import NamedTuple, Protocol

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Extent, Lanes
from strida.core.rounding import CACHE_LINE
from strida.core.spec import Strided
from strida.kernel.lang.calling import Arguments
from strida.kernel.lang.control import otherwise, when
from strida.kernel.lang.memory import Pointer, fence
from strida.kernel.lang.types import INT64, UINT8, Type
from strida.kernel.lang.values import Expr, Index, constant
from strida.kernel.lib.window.nest import Six

# These two apply to the bytes that one launch reads and writes in all. Below the first, its arrays
# are likely to be in a cache already. From the second, it pushes its own results out of the cache.
SMALLEST_PREFETCHED_BYTES = 16 * 2**20
SMALLEST_UNCACHED_BYTES = 44 * 2**20
PREFETCH_DISTANCE = 4096


class WindowSpot(NamedTuple):
    """Where a vector lies: it starts `skip` lanes on from `position`."""

    position: Six[Expr]
    lanes: Lanes
    skip: Index = 0
    # How far along w each lane's element is from the position, where lanes differ in that.
    pixels: tuple[int, ...] = (0,)
    # True if no lane's window is clipped along w.
    is_inside: bool = False


class Source(Protocol):
    """What a schedule loads from: an array, scratch memory or a fused computation."""

    def load(self, spot: WindowSpot) -> Expr: ...


class Sink(Protocol):
    """What a schedule stores into: an array or a fused computation."""

    def store(self, spot: WindowSpot, value: Expr) -> None: ...

    def close(self) -> None: ...


class ViewConfig(NamedTuple):
    element_type: Type
    step: int | None  # From one lane to the next, if that is known while compiling.
    prefetches: bool
    bypasses_cache: bool
    is_scalar: bool


class Access(NamedTuple):
    """How a kernel goes through one array."""

    name: str
    array: Strided
    strides: Six[int]
    step: int  # From one lane to the next.

    def config(self, traffic: int, is_left_to_hardware: bool = False) -> ViewConfig:
        """The compile-time part of the access. `traffic` is all the bytes that the launch moves."""
        nbytes = traffic if self.step == 1 else 0
        return ViewConfig(
            Type.of(self.array.dtype),
            self.step if self.step in (-1, 0, 1) else None,
            prefetches=nbytes >= SMALLEST_PREFETCHED_BYTES and not is_left_to_hardware,
            bypasses_cache=nbytes >= SMALLEST_UNCACHED_BYTES and self._has_whole_lines(),
            is_scalar=not self.array.shape,
        )

    def _has_whole_lines(self) -> bool:
        """Whether rows consist of whole cache lines.

        Mixing ordinary and non-temporal stores within a row is slower than either alone.
        """
        line = CACHE_LINE // self.array.dtype.itemsize
        *between_rows, w, _ = self.strides
        return not any(stride % line for stride in between_rows) and (w % line == 0 or 0 < w <= 4)

    def sizes(self) -> dict[str, int]:
        shape, _, strides = self.array
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        sizes = self.strides._asdict() | {
            "step": self.step,
            "low": sum(reach for reach in reaches if reach < 0),
            "high": sum(reach for reach in reaches if reach > 0) + 1,
        }
        return {f"{self.name}.{key}": value for key, value in sizes.items()}


def pointer_at(origin: Pointer, position: Six[Expr], strides: Six[Expr]) -> Pointer:
    """The address of a position. Outer axes come first, so that their terms are hoisted."""
    for coordinate, stride in zip(position, strides, strict=True):
        origin += coordinate * stride
    return origin


class ArrayView:
    """One of the launch's arrays, inside the kernel."""

    def __init__(
        self, target: Target, arguments: Arguments, buffer: int, name: str, config: ViewConfig
    ) -> None:
        def size(key: str) -> Expr:
            return arguments.size(f"{name}.{key}")

        self.target, self.config = target, config
        self.origin = arguments.buffer(buffer, config.element_type)
        self.strides = Six(*map(size, Six._fields))
        self.step = size("step") if config.step is None else constant(config.step)
        self.extent = Extent(self.origin + size("low"), self.origin + size("high"))

    def pointer(self, spot: WindowSpot) -> Pointer:
        return pointer_at(self.origin, spot.position, self.strides) + spot.skip * self.step

    def load(self, spot: WindowSpot) -> Expr:
        pointer = self.pointer(spot)
        self._prefetch(pointer)
        return vectors.load(self.target, pointer, self.step, spot.lanes, self.extent)

    def store(self, spot: WindowSpot, value: Expr) -> None:
        pointer, stored = (
            self.pointer(spot),
            value.to(self.config.element_type).spread(spot.lanes.width),
        )
        # A line that is written whole need not be read first, which saves a third of the traffic.
        may_bypass = self.config.bypasses_cache and stored.type.bytes == CACHE_LINE
        is_line = (pointer.address.to(INT64) % CACHE_LINE == 0) & spot.lanes.are_all()
        with when(may_bypass & is_line):
            pointer.store_past_cache(stored)
        with otherwise():
            self._prefetch(pointer)
            vectors.store_row_end(self.target, pointer, self.step, spot.lanes, stored)

    def close(self) -> None:
        """Call this after the last store."""
        if self.config.bypasses_cache:
            fence()

    def _prefetch(self, pointer: Pointer) -> None:
        if self.config.prefetches:
            (pointer.to(UINT8) + PREFETCH_DISTANCE).prefetch()
