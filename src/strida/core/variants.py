"""The versions of one computation, each of which serves the calls that pass its guards."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Generic, TypeVar

from strida.core.cache import Cache

V = TypeVar("V")
R = TypeVar("R")


class Variants(Generic[V]):
    """It keeps those that were used last. Finding one takes no lock."""

    def __init__(self, capacity: int, first: Iterable[V] = ()) -> None:
        self._capacity = capacity
        self._by_number: OrderedDict[int, V] = OrderedDict(enumerate(first))
        self._count = len(self._by_number)
        # Threads that miss together ask it for the same number, so only one of them makes that.
        self._newest: Cache[int, V] = Cache(1)

    def __len__(self) -> int:
        return len(self._by_number)

    def __iter__(self) -> Iterator[V]:
        """The last that was used comes first."""
        return reversed(list(self._by_number.values()))

    def find(self, attempt: Callable[[V], R | None]) -> R | None:
        """What `attempt` gives for a variant that fits. For any other it must give None."""
        for number, variant in reversed(list(self._by_number.items())):
            if (result := attempt(variant)) is not None:
                with suppress(KeyError):  # Another thread has evicted it.
                    self._by_number.move_to_end(number)
                return result
        return None

    def find_or_make(self, attempt: Callable[[V], R | None], make: Callable[[], V]) -> R:
        """`make` must give a variant that fits. Its error reaches this caller alone."""
        own: list[V] = []

        def add() -> V:
            own.append(make())
            self._by_number[number] = own[0]
            while len(self._by_number) > self._capacity:
                self._by_number.popitem(last=False)
            return own[0]

        while not own:
            number = self._count
            if (result := self.find(attempt)) is not None:
                return result
            self._newest.get_or_make(number, add)
            self._count = max(self._count, number + 1)
        result = attempt(own[0])
        assert result is not None, "a variant fails the guards of the call that it was made for"
        return result
