"""What the layers above need from a device."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, TypeVar, runtime_checkable

from strida.core.dtypes import FLOAT64, Array, DType
from strida.core.errors import DeviceError
from strida.core.spec import Shape, Strided

if TYPE_CHECKING:
    from strida.kernel.lang.calling import Launch
    from strida.runtime.program import Program

T = TypeVar("T")


class DeviceArray(NamedTuple):
    """What a NumPy array is to the CPU, for a device with memory of its own."""

    memory: Any
    offset: int  # In bytes, as the strides are.
    shape: Shape
    dtype: DType
    strides: tuple[int, ...]

    @classmethod
    def of(cls, memory: Any, offset: int, strided: Strided) -> "DeviceArray":
        return cls(memory, offset, strided.shape, strided.dtype, strided.byte_strides)

    @property
    def strided(self) -> Strided:
        size = self.dtype.itemsize
        return Strided(self.shape, self.dtype, tuple([step // size for step in self.strides]))


# An array in a device's own form: NumPy's on the host, and a `DeviceArray` elsewhere. Which one
# depends on the device in hand, so a type checker cannot know.
AnyArray: TypeAlias = Any
# Runs a program on a tuple with its inputs, its results and any arena.
Run: TypeAlias = Callable[[tuple[AnyArray, ...]], None]


class Device(Protocol):
    """Its arrays are NumPy's if it `is_host`, and otherwise `DeviceArray`s."""

    name: str
    is_host: bool
    uploads: int
    downloads: int

    def __hash__(self) -> int: ...

    @property
    def description(self) -> str:
        """One line on the hardware, for people."""

    @property
    def identity(self) -> str:
        """All that plans and their speed depend on, beside the operator and its operands."""

    def has_type(self, dtype: DType) -> bool: ...

    def has_kernel(self, operator: str) -> bool: ...

    def speed(self, chunks: int) -> float:
        """Roughly how many CPU cores it is worth on a launch of this many chunks."""

    def allocator(self, tensor: Strided) -> Callable[[], AnyArray]:
        """A function that returns a new, uninitialised array with these dense strides."""

    def arena_allocator(self, nbytes: int) -> Callable[[], AnyArray]:
        """The same for at least this many bytes, which only one run of a program uses."""

    def from_host(self, array: Array) -> AnyArray:
        """An array with the same strides, which nothing may write to."""

    def to_host(self, array: AnyArray) -> Array: ...

    def wait(self) -> None:
        """Return when all that was started has finished."""

    def clear_caches(self) -> None:
        """Give back pooled memory, and the kernels that no program uses."""

    def choices(self, operator: str) -> int:
        """How many variants of the operator's kernel there are to tune among."""

    def plan(
        self,
        operator: str,
        inputs: Sequence[Strided],
        outputs: Sequence[Strided],
        attributes: object,
        choice: int = 0,
    ) -> "list[Launch] | None":
        """The launches of one step, or None for a fused step that is better run in parts."""

    def prepare(self, launches: "Sequence[Launch]") -> None:
        """Compile the kernels of several programs at once, ahead of loading them."""

    def load(self, program: "Program") -> Run:
        """Compile its kernels. The result raises an error if one of them refuses its data."""

    def load_symbolic(self, program: "Program") -> "Template":
        """The same for a program whose sizes may be symbolic."""


class Template(Protocol):
    """A loaded program with holes for its symbolic sizes."""

    sizes: list[int]

    def bound(self, values: Sequence[int], concrete: Callable[[Any], Any]) -> Run:
        """With these values for `sizes`. `concrete` puts numbers into any part of the program."""

    def allocator(self, tensor: Strided) -> Callable[[], AnyArray]:
        """As the device's, but pooled memory stays for as long as the template does."""

    def arena_allocator(self, nbytes: int) -> Callable[[], AnyArray]: ...


def symbolic_if_possible(
    device: Device, make: Callable[[bool], T], load: Callable[[T], object]
) -> T:
    """`make` is told whether extents are to be symbolic, and `load` compiles what it has made.

    What follows from extents, such as the weights of a resize, may be worked out in float64. For a
    device without that type it takes concrete extents, since the host then does it.
    """
    if device.has_type(FLOAT64):
        return make(True)
    try:
        load(made := make(True))
    except DeviceError:
        return make(False)
    return made


class Accelerator(Device, Protocol):
    """A device with memory of its own. Transfers take one-dimensional arrays of bytes."""

    def require(self, dtype: DType) -> None: ...

    def allocate(self, nbytes: int) -> Any: ...

    def upload(self, memory: Any, offset: int, data: Array) -> None: ...

    def download(self, memory: Any, offset: int, data: Array) -> None: ...


@runtime_checkable
class Exchanging(Accelerator, Protocol):
    """A device whose memory other libraries can share, through DLPack."""

    def borrow(self, producer: Any) -> tuple[DeviceArray, int]:
        """The producer's array, and the size of the memory that it lies in."""

    def lend(self, array: DeviceArray) -> Any:
        """An object over the same memory, with a `__dlpack__` to call within `current`."""

    def current(self) -> AbstractContextManager[None]: ...

    def address_of(self, memory: Any) -> int: ...
