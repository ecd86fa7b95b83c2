"""Makes every trace of a jitted function see the same values in all that it captures.

A captured array is copied at the first trace. If it has changed by a later one, a copy of the
function is traced, which reaches the first value. That covers what the function works out from the
array with NumPy too, which no trace can see. Numbers and strings are kept in the same way, and
so is which items a list or a dict has.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import numpy as np

from strida.functions.placing import moved
from strida.tensor.tensor import Tensor, wrap
from strida.transforms.contents import bytes_to_load, checksum_of, elements, is_in_memory
from strida.transforms.recorder import Constants, are_identical, shared_constant
from strida.transforms.scope import Path, Scope
from strida.transforms.substitution import refusal, substituted

# A function may reach far more than it reads. Beyond this, only checksums are kept.
MOST_COPIED_BYTES = 256 * 2**20
MOST_LOADED_BYTES = 256.0 * 2**20  # Of lazy arrays and read-only mapped files, for each trace.

T = TypeVar("T")
Container = list[object] | dict[object, object]


class Captures:
    """The first value of all that a function, or a group of static arguments, reaches."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._first_values: dict[Path, _FirstValue] = {}
        self._first_scalars: dict[Path, object] = {}
        self._first_containers: dict[Path, Container] = {}

    @contextmanager
    def as_first_read(self, root: T, f: object) -> Iterator[T]:
        """Around a trace of f. It gives the root, or a copy that reaches the first values."""
        scope, known = Scope(root, f), self._first_values
        changed = {
            path: known[path].stand_in(path)
            for path, x in _watched(scope)
            if path in known and not known[path].matches(x)
        }
        for path, first in list(self._first_scalars.items()):
            if not _is_same(scope.scalars.get(path, first), first):
                changed[path] = first
        containers = _containers(scope)
        self._restore_items(containers, scope, changed)
        yield substituted(root, scope, changed) if changed else root
        # What changed during the trace is the function's own doing, as in a table that it fills.
        after = Scope(root, f)
        self._remember({path: x for path, x in _watched(after) if path not in changed})
        for path in scope.scalars.keys() - changed.keys():
            if _is_same(scalar := scope.scalars[path], after.scalars.get(path)):
                self._first_scalars[path] = scalar
            else:
                self._first_scalars.pop(path, None)
        for path in containers.keys() - changed.keys():
            if _keys(containers[path]) == _keys(after.owners.get(path)):
                self._first_containers[path] = containers[path]
            else:
                self._first_containers.pop(path, None)

    def _restore_items(
        self, containers: dict[Path, Container], scope: Scope, changed: dict[Path, object]
    ) -> None:
        """Add to `changed` the first state of each container that has gained or lost items."""
        for path, now in containers.items():
            first = self._first_containers.get(path, now)
            if _keys(first) == _keys(now):
                continue
            is_shared = len(scope.holders[id(scope.owners[path])]) > 1
            if is_shared or any(path[: len(other)] == other[: len(path)] for other in changed):
                raise refusal(path)
            changed[path] = first.copy()

    def _remember(self, arrays: dict[Path, object]) -> None:
        known = self._first_values
        room = MOST_COPIED_BYTES - sum(each.copied_bytes for each in list(known.values()))
        for path, x in arrays.items():
            if not (path in known and known[path].matches(x)):
                known[path] = _FirstValue(x, self._constants, room)
                room -= known[path].copied_bytes


class _FirstValue:
    """A copy or a checksum of what an array first held. The graphs' constants share the copy."""

    def __init__(self, x: object, constants: Constants, room: int) -> None:
        array, self._device = elements(x), x.device if isinstance(x, Tensor) else None
        is_plain = isinstance(x, Tensor) or type(x) in (np.ndarray, np.memmap)
        is_copied = is_plain and array.nbytes <= room
        self.copied_bytes = array.nbytes if is_copied else 0
        self._copy = shared_constant(array, constants) if is_copied else None
        self._checksum = None if is_copied else checksum_of(array)

    def matches(self, x: object) -> bool:
        if self._copy is None:
            return checksum_of(elements(x)) == self._checksum
        return are_identical(self._copy.data, elements(x))

    def stand_in(self, path: Path) -> object:
        if self._copy is None:
            raise refusal(path)
        array = np.array(self._copy.data)
        return array if self._device is None else moved(wrap(array), self._device)


def _watched(scope: Scope) -> Iterator[tuple[Path, object]]:
    """A function may read a small part of a huge file, so only so much is loaded to compare."""
    room = MOST_LOADED_BYTES
    for path, x in scope.arrays.items():
        if is_in_memory(x):
            yield path, x
        elif (size := bytes_to_load(x)) <= room:
            room -= size
            yield path, x


def _containers(scope: Scope) -> dict[Path, Container]:
    """A shallow copy of each list and dict."""
    owners = scope.owners.items()
    return {path: x.copy() for path, x in owners if path and (type(x) is list or type(x) is dict)}


def _keys(container: object) -> object:
    if isinstance(container, dict):
        return list(container)
    return len(container) if isinstance(container, list) else None


def _is_same(a: object, b: object) -> bool:
    """For plain values. It tells 2 from 2.0 and 0.0 from -0.0, and takes NaN as itself."""
    return a is b or (type(a) is type(b) and repr(a) == repr(b))
