"""Arrays in files, which are read and written a box at a time. Workers open them by their paths."""

import functools
import importlib
import itertools
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Literal

import numpy as np

from strida.chunked.jobs import Box, key_of, shape_of
from strida.core import limits
from strida.core.dtypes import Array, DType
from strida.core.files import FileError, file_errors
from strida.core.rounding import ceil_div
from strida.core.spec import Shape, Spec
from strida.volumes.description import UNKNOWN, Description
from strida.volumes.stamps import CHANGED, Stamp, check_stamps

Order = Literal["C", "F"]
DRAFT_LOST = "its draft was deleted or changed during the run"


def from_extra(module: str, extra: str = "dask") -> ModuleType:
    """Import a module that an extra brings, or say how to install it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise FileError(f"this needs {error.name}: pip install 'strida[{extra}]'") from None


class Store(ABC):
    """An input, or the draft of a result.

    A *tally* stands for the files that writing made, and tallies add up. It lets the process that
    leads a run see whether all that its workers wrote is still there.
    """

    chunks: Shape  # The boxes that are best read whole.
    shards: Shape  # The boxes that two threads must not write into at once.
    order: Order = "C"
    is_bare = False  # Whether its format is one for any array, with no planes in it.
    is_picture = False  # Whether it is the one image of a picture file or a TIFF.

    def __init__(self, path: Path, shape: Shape, dtype: DType) -> None:
        self.path, self.shape, self.dtype = path.resolve(), tuple(map(int, shape)), dtype
        self.name = path  # For messages.
        self.chunks = self.shards = (1,) * len(shape)
        self.description = Description.of_roles(UNKNOWN * len(shape))
        self.stamps: dict[Path, Stamp] = {}  # Of files that must stay as they were when opened.
        limits.check_array(self.spec)

    @property
    def spec(self) -> Spec:
        # By its name, since NumPy has two types of 64-bit integer, and zarr knows only one.
        native = np.dtype(self.dtype.name) if self.dtype.kind in "iu" else self.dtype
        return Spec(self.shape, native.newbyteorder("="))

    @property
    def whole(self) -> Box:
        return tuple((0, size) for size in self.shape)

    def call(self, name: Path) -> None:
        """Give it another name in messages."""
        self.name = name

    def read(self, box: Box) -> Array:
        with self._reading():
            return self._read(box)

    def peek(self, box: Box) -> Array:
        """Like `read`, but this thread's next `peek` may overwrite the block."""
        return self.read(box)

    def write(self, box: Box, block: Array) -> int:
        """Returns a tally."""
        with self.writing():
            return self._write(box, block)

    @property
    def files(self) -> set[Path]:
        """Those that are watched."""
        return set(self.stamps)

    def watch_files(self, stamps: dict[Path, Stamp]) -> None:
        self.stamps |= stamps

    def check_stamps(self) -> None:
        """The quick part of `check_unchanged`, which lets a long run fail early."""
        with file_errors("read", self.name):
            check_stamps(self.stamps)

    def check_unchanged(self) -> None:
        """Call it after the last read, before anything that was read is trusted."""
        self.check_stamps()
        with file_errors("read", self.name):
            if not self._is_unchanged():
                raise FileError(CHANGED)

    def check_complete(self, tally: int) -> None:
        """Call it after the last write, with the sum of the tallies."""
        with self.writing():
            if self._tally() != tally:
                raise FileError(DRAFT_LOST)

    def close(self) -> None:
        """Call it after the last read, since Windows cannot replace a file that is open."""
        return None

    @contextmanager
    def _reading(self) -> Iterator[None]:
        with file_errors("read", self.name):
            try:
                yield
            except Exception:
                check_stamps(self.stamps)  # A change would be the true cause.
                if not self._is_unchanged():
                    raise FileError(CHANGED) from None
                raise

    @contextmanager
    def writing(self) -> Iterator[None]:
        """It refuses a draft that is gone, and names the result in errors."""
        with file_errors("write", self.name):
            self._check_draft()
            yield

    def _check_draft(self) -> None:
        try:
            check_stamps(self.stamps)
        except FileError:
            raise FileError(DRAFT_LOST) from None

    def _is_unchanged(self) -> bool:
        """For files that are too many to have stamps."""
        return True

    def _tally(self) -> int:
        return 0

    @abstractmethod
    def _read(self, box: Box) -> Array: ...

    def _write(self, box: Box, block: Array) -> int:
        raise FileError("it is only for reading")

    def __getstate__(self) -> dict[str, object]:
        return {name: x for name, x in vars(self).items() if name not in ("opened", "_per_thread")}


class BufferedStore(Store):
    """One that reads into memory that it is given."""

    @functools.cached_property
    def _per_thread(self) -> threading.local:
        return threading.local()

    def peek(self, box: Box) -> Array:
        """The page faults of a new buffer would cost as much as the read."""
        own, size = self._per_thread, math.prod(shape_of(box))
        if not hasattr(own, "buffer") or own.buffer.size < size:
            own.buffer = np.empty(size, self.dtype)
        with self._reading():
            return self._read_into(own.buffer[:size], box)

    def _read(self, box: Box) -> Array:
        return self._read_into(np.empty(math.prod(shape_of(box)), self.dtype), box)

    def _read_into(self, buffer: Array, box: Box) -> Array:
        block = buffer.reshape(shape_of(box), order=self.order)
        if block.size:
            self._fill(block, box)
        return block

    @abstractmethod
    def _fill(self, block: Array, box: Box) -> None: ...


class InMemory(Store):
    """A file that is decoded whole when it is opened."""

    def __init__(self, path: Path, array: Array) -> None:
        super().__init__(path, array.shape, array.dtype)
        self.array = array

    def _read(self, box: Box) -> Array:
        return self.array[key_of(box)]


def chunks_in(box: Box, chunks: Shape) -> Iterator[tuple[Shape, Box, Box]]:
    """For each chunk under a box: its index, its whole box, and the part of that within `box`."""
    axes = [
        [
            (n, (n * size, (n + 1) * size), (max(a, n * size), min(b, (n + 1) * size)))
            for n in range(a // size, ceil_div(b, size))
        ]
        for (a, b), size in zip(box, chunks, strict=True)
    ]
    for parts in itertools.product(*axes):
        index, chunk, common = zip(*parts, strict=True)
        yield index, chunk, common
