"""Makes every trace of a jitted function see the same values in the arrays that it captures.

A captured array is copied at the first trace. If it has changed by a later one, a copy of the
function is traced, which reaches the first value. That covers what the function works out from the
array with NumPy too, which no trace can see.
"""

import zlib
from array import ArrayType
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np

from strida.compiler.ir import stored_part
from strida.core import dtypes
from strida.core.dtypes import Array
from strida.functions.placing import moved
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import Tensor, read, wrap
from strida.transforms.recorder import Constants, are_identical, shared_constant
from strida.transforms.scope import Path, Scope
from strida.transforms.substitution import refusal, substituted

# A function may reach far more than it reads. Beyond this, only checksums are kept.
MOST_COPIED_BYTES = 256 * 2**20
BLOCK = 2**16  # How many elements go into a checksum at a time.

T = TypeVar("T")


class Captures:
    """The first value of each array that a function, or a group of static arguments, reaches."""

    def __init__(self, constants: Constants) -> None:
        self._constants = constants
        self._first_values: dict[Path, _FirstValue] = {}

    @contextmanager
    def as_first_read(self, root: T, f: object) -> Iterator[T]:
        """Around a trace of f. It gives the root, or a copy that reaches the first values."""
        scope, known = Scope(root, f), self._first_values
        changed = {
            path: known[path].stand_in(path)
            for path, x in _watched(scope)
            if path in known and not known[path].matches(x)
        }
        yield substituted(root, scope, changed) if changed else root
        # What changed during the trace is the function's own doing, as in a table that it fills.
        self._remember({path: x for path, x in _watched(Scope(root, f)) if path not in changed})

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
        array, self._device = _elements(x), x.device if isinstance(x, Tensor) else None
        is_plain = isinstance(x, Tensor) or type(x) in (np.ndarray, np.memmap)
        is_copied = is_plain and array.nbytes <= room
        self.copied_bytes = array.nbytes if is_copied else 0
        self._copy = shared_constant(array, constants) if is_copied else None
        self._checksum = None if is_copied else _checksum(array)

    def matches(self, x: object) -> bool:
        if self._copy is None:
            return _checksum(_elements(x)) == self._checksum
        return are_identical(self._copy.data, _elements(x))

    def stand_in(self, path: Path) -> object:
        if self._copy is None:
            raise refusal(path)
        array = np.array(self._copy.data)
        return array if self._device is None else moved(wrap(array), self._device)


def _watched(scope: Scope) -> Iterator[tuple[Path, object]]:
    return ((path, x) for path, x in scope.arrays.items() if _is_in_memory(x))


def _is_in_memory(x: Any) -> bool:
    """Lazy arrays and files that are mapped for reading are not loaded just to be compared."""
    if isinstance(x, np.ndarray):
        return dtypes.is_supported(x.dtype) and getattr(x, "mode", None) != "r"
    if hasattr(x, "is_cpu"):  # It is PyTorch's.
        return bool(x.is_cpu and str(x.layout) == "torch.strided" and not x.is_quantized)
    return isinstance(x, Tensor | ArrayType | bytearray) and not isinstance(x, Symbolic)


def _elements(x: object) -> Array:
    if isinstance(x, np.ndarray):
        return np.asarray(x)
    return read(x.detach() if hasattr(x, "detach") else x)


def _checksum(array: Array) -> Hashable:
    checksum, part = 0, stored_part(array)
    for block in np.nditer(part, ["external_loop", "buffered", "zerosize_ok"], buffersize=BLOCK):
        checksum = zlib.crc32(np.asarray(block).tobytes(), checksum)
    return array.shape, array.strides, array.dtype, checksum
