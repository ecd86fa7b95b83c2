"""A folder of numbered pictures or TIFF files, as one array."""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from strida.chunked.jobs import Box
from strida.core.dtypes import Array
from strida.core.files import FileError, file_errors
from strida.core.spec import Shape
from strida.volumes.description import POSITIONS, ROLES_BY_NAME, TIME, UNKNOWN
from strida.volumes.formats import pictures
from strida.volumes.formats.tiff import ome_xml
from strida.volumes.formats.tiff.reading import is_tiff
from strida.volumes.stamps import stamps_of
from strida.volumes.stores import BufferedStore, Store

SUFFIXES = (".tif", ".tiff", ".gif", ".pbm", ".pnm", *pictures.WRITABLE)
NUMBER = re.compile(r"([0-9]+)")
ROLES = ROLES_BY_NAME | {"frame": TIME, "xy": POSITIONS, "x": UNKNOWN, "y": UNKNOWN, "l": UNKNOWN}
REMEMBERED_FILES = 256  # TIFF files whose tags are kept between reads.
SUBTLE_DIFFERENCE = "another palette, scale, missing value or place on the map"

Open = Callable[[Path], Store]


def _kind_of(store: Store) -> tuple[str, object]:
    """What all slices must share: as a message puts it, and in full."""
    description, colour = store.description, store.description.colour
    palette = None if colour is None or colour.palette is None else colour.palette.tobytes()
    text = f"{store.spec}, in {description.model}"
    # The tiles of a map are numbered too, but lie side by side.
    place = description.placement and [description.axis(role) for role in "YX"]
    return text, (text, palette, repr(description.nodata), description.scalings, place)


class _Slices(BufferedStore):
    def __init__(
        self, folder: Path, files: list[Path], grid: Shape, first: Store, open_file: Open
    ) -> None:
        super().__init__(folder, (*grid, *first.shape), first.spec.dtype)
        self.paths, self.grid, self._open, self._kind = files, grid, open_file, _kind_of(first)
        self._are_tiffs = is_tiff(files[0])
        self.chunks = (*(1 for _ in grid), *(first.chunks if self._are_tiffs else first.shape))

    @functools.cached_property
    def opened(self) -> Callable[[int], Store]:
        return functools.lru_cache(REMEMBERED_FILES if self._are_tiffs else 0)(self.slice)

    def slice(self, number: int) -> Store:
        with file_errors("read its slice", path := self.paths[number]):
            store = self._open(path)
        if (kind := _kind_of(store)) != self._kind:
            detail = SUBTLE_DIFFERENCE if kind[0] == self._kind[0] else kind[0]
            raise _unequal(path, detail, self.paths[0], self._kind[0])
        return store

    def _fill(self, block: Array, box: Box) -> None:
        count = len(self.grid)
        places = itertools.product(*itertools.starmap(range, box[:count]))
        for target, place in zip(block.reshape(-1, *block.shape[count:]), places, strict=True):
            target[...] = self.opened(int(np.ravel_multi_index(place, self.grid))).read(box[count:])

    def check_stamps(self) -> None:
        """The files are too many to look at after each unit of work."""

    def check_unchanged(self) -> None:
        super().check_stamps()


def _unequal(path: Path, kind: str, first: Path, first_kind: str) -> FileError:
    return FileError(
        f"its slices differ: {path.name} has {kind}, and {first.name} has {first_kind}"
    )


def open_slices(folder: Path, open_file: Open) -> Store | None:
    """None if it has no numbered pictures. `open_file` opens one of them."""
    numbered = _largest_family(folder)
    if not numbered:
        return None
    first_path = min(numbered, key=numbered.__getitem__)
    stamps = stamps_of(numbered)
    with file_errors("read its slice", first_path):
        first = open_file(first_path)
    if first.files >= stamps.keys() and len(stamps) > 1:  # Their own metadata ties them together.
        return first
    fields = [
        n for n in range(len(numbered[first_path])) if len({x[n] for x in numbered.values()}) > 1
    ]
    fields = fields or [len(numbered[first_path]) - 1]
    files, grid = _in_grid(numbered, fields, first_path)
    store = _Slices(folder, files, grid, first, open_file)
    roles = _roles_named(NUMBER.split(first_path.stem)[::2], fields, first.description.roles)
    axes = [ome_xml.axis_for(role, first.description) for role in roles]
    store.description = first.description.but(axes=(*axes, *first.description.axes))
    store.stamps = stamps
    _check_all(store)
    return store


def _largest_family(folder: Path) -> dict[Path, tuple[int, ...]]:
    """The files whose names differ only in their numbers, with those numbers."""
    families: dict[tuple[str, ...], dict[Path, tuple[int, ...]]] = {}
    for path in sorted(folder.iterdir()):
        parts = NUMBER.split(path.stem.lower())
        if path.suffix.lower() in SUFFIXES and len(parts) > 1 and not path.name.startswith("."):
            families.setdefault(tuple(parts[::2]), {})[path] = tuple(map(int, parts[1::2]))
    largest, *others = sorted(families.values(), key=len, reverse=True) or [{}]
    if others and len(others[0]) >= min(len(largest), 2):
        one, other = (min(each).name for each in (largest, others[0]))
        raise FileError(f"it holds several series, such as {one} and {other}; give each a folder")
    return largest


def _in_grid(
    numbered: dict[Path, tuple[int, ...]], fields: list[int], first: Path
) -> tuple[list[Path], Shape]:
    """Every combination of the numbers that vary must be there once."""
    by_place: dict[tuple[int, ...], Path] = {}
    for path, numbers in numbered.items():
        if (other := by_place.setdefault(tuple(numbers[n] for n in fields), path)) != path:
            raise FileError(f"{other.name} and {path.name} have the same number")
    spans = [range(min(each), max(each) + 1) for each in zip(*by_place, strict=True)]
    grid = tuple(span.stop - span.start for span in spans)
    # A lazy count, since numbers such as time stamps span far more than there are files.
    for flat in range(len(by_place) + 1):
        place, rest = list[int](), flat
        for span, size in zip(spans[::-1], grid[::-1], strict=True):
            rest, offset = divmod(rest, size)
            place.insert(0, span.start + offset)
        if not rest and tuple(place) not in by_place:
            raise FileError(f"there is a gap: {_name_like(first, fields, place)} is missing")
    return [by_place[place] for place in sorted(by_place)], grid


def _name_like(path: Path, fields: Sequence[int], numbers: Sequence[int]) -> str:
    parts: list[Any] = NUMBER.split(path.stem)
    for field, number in zip(fields, numbers, strict=True):
        parts[2 * field + 1] = str(number).zfill(len(parts[2 * field + 1]))
    return "".join(parts) + path.suffix


def _roles_named(texts: Sequence[str], fields: Sequence[int], taken: str) -> list[str]:
    """The word before a number names its axis. One that has no known word is depth."""
    roles: list[str] = []
    for field in fields:
        word = (re.findall("[a-z]+", texts[field].lower()) or [""])[-1]
        role = ROLES.get(word, UNKNOWN)
        roles.append(UNKNOWN if role in (*taken, *roles) else role)
    if (roles + list(taken)).count(UNKNOWN) == 1 and "Z" not in (*taken, *roles):
        roles = ["Z" if role == UNKNOWN else role for role in roles]
    return roles


def _check_all(store: _Slices) -> None:
    """By their headers, so that a long run does not fail at its last slice."""
    first = store.paths[0]
    outline = None if is_tiff(first) else pictures.outline(first)
    for number, path in enumerate(store.paths[1:], 1):
        if outline is None or is_tiff(path):
            store.slice(number)
            continue
        with file_errors("read its slice", path):
            own = pictures.outline(path)
        if own != outline:
            raise _unequal(path, own, first, outline)
