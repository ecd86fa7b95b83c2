"""What the layers above need from a device."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeAlias

from strida.core.dtypes import Array
from strida.core.spec import Strided

# Runs one operator on its inputs followed by its outputs.
Runner: TypeAlias = Callable[[tuple[Array, ...]], None]


class Device(Protocol):
    name: str

    @property
    def description(self) -> str:
        """One line on the hardware, for people."""

    def has_kernel(self, operator: str) -> bool: ...

    def allocator(self, tensor: Strided) -> Callable[[], Array]:
        """A function that returns a new, uninitialised array of this dense form."""

    def prepare(
        self, operator: str, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: Any
    ) -> Runner:
        """Do all the work that does not depend on the data, compiling included."""
