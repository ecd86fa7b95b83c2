"""What the layers above need from a device."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from strida.core.dtypes import Array
from strida.core.spec import Strided

# Runs one operator on its inputs followed by its outputs.
Runner: TypeAlias = Callable[[tuple[Array, ...]], None]


class Failure(NamedTuple):
    """A kernel found its data at fault."""

    launch: int


class Device(Protocol):
    name: str

    @property
    def description(self) -> str:
        """One line on the hardware, for people."""

    @property
    def identity(self) -> str:
        """All that the speed of a launch depends on, beside the launch."""

    def get_num_threads(self) -> int: ...

    def has_kernel(self, operator: str) -> bool: ...

    def allocator(self, tensor: Strided) -> Callable[[], Array]:
        """A function that returns a new, uninitialised array of this dense form."""

    def prepare(
        self, operator: str, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: Any
    ) -> Runner:
        """Do all the work that does not depend on the data, compiling included."""

    def choices(self, operator: str) -> int:
        """How many variants of the operator's kernel there are to tune among."""

    def plan(
        self,
        operator: str,
        inputs: Sequence[Strided],
        outputs: Sequence[Strided],
        attributes: Any,
        choice: int = 0,
    ) -> Any:
        """The launches of one step, or None for a fused step that is better run in parts."""

    def link(self, launches: Sequence[Any]) -> Callable[[tuple[Array, ...]], Failure | None]:
        """One call that runs all the launches."""
