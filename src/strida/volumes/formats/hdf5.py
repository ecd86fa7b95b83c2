"""One dataset of an HDF5 file, read by h5py."""

import functools
import json
from pathlib import Path
from typing import Any

import numpy as np

from strida.chunked.jobs import Box, key_of
from strida.core.dtypes import Array
from strida.core.files import FileError, decoding
from strida.volumes.description import Axis, Description
from strida.volumes.formats import attributes
from strida.volumes.raw import RawFile
from strida.volumes.stores import BufferedStore, Store, from_extra

MAGIC = b"\x89HDF\r\n\x1a\n"
SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".ims", ".nxs")  # Its magic may follow a user's block.
BOOKKEEPING = ("DIMENSION_LIST", "DIMENSION_LABELS", "_Netcdf4Coordinates", "_Netcdf4Dimid")
MOST_LISTED = 8


def is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC or path.suffix.lower() in SUFFIXES


class _Dataset(BufferedStore):
    """One that is stored in chunks, or in other files."""

    def __init__(self, path: Path, dataset: Any) -> None:
        super().__init__(path, dataset.shape, dataset.dtype)
        self.key, self._files = dataset.name, list[Any]()
        self.chunks = dataset.chunks or (*self.chunks[:-1], *self.shape[-1:])

    @functools.cached_property
    def opened(self) -> Any:
        self._files.append(from_extra("h5py", "formats").File(self.path, "r", locking=False))
        return self._files[-1][self.key]

    def _fill(self, block: Array, box: Box) -> None:
        with decoding():
            self.opened.read_direct(block, key_of(box))

    def close(self) -> None:
        vars(self).pop("opened", None)
        while self._files:
            self._files.pop().close()

    def __getstate__(self) -> dict[str, object]:
        return super().__getstate__() | {"_files": []}


def open_hdf5(path: Path, part: str | None) -> Store:
    """`part` names a dataset, or a group that holds only one."""
    h5py = from_extra("h5py", "formats")
    with decoding(), h5py.File(path, "r", locking=False) as file:
        dataset = _chosen(h5py, file, path, part)
        if dataset.dtype.kind not in "biuf":
            raise FileError(f"{dataset.name} holds {dataset.dtype}, which are not numbers")
        _check_readable(h5py, dataset, path)
        store: Store
        # The offset of a dataset that was never written, or is linked to, is not in this file.
        is_here = dataset.file == file and dataset.id.get_storage_size() == dataset.nbytes
        is_native = dataset.id.get_type() == h5py.h5t.py_create(dataset.dtype)
        if is_here and is_native and (offset := dataset.id.get_offset()) is not None:
            store = RawFile(path, offset, dataset.shape, dataset.dtype)
        else:
            store = _Dataset(Path(dataset.file.filename), dataset)
        store.description = _described(dataset)
    return store


def _chosen(h5py: Any, file: Any, path: Path, part: str | None) -> Any:
    if part is not None and part not in file:
        raise FileError(f"it has no dataset {part!r}")
    if isinstance(node := file[part or "/"], h5py.Dataset):
        return node
    found = []

    def visit(_: str, each: Any) -> None:
        if isinstance(each, h5py.Dataset) and each.dtype.kind in "biuf" and each.ndim > 1:
            found.append(each)

    node.visititems(visit)
    if len(found) != 1:
        names = ", ".join(f"{path}{each.name}" for each in found[:MOST_LISTED])
        advice = f"; name one, as in {names}" if found else ""
        raise FileError(f"it holds {len(found)} datasets of numbers with several axes{advice}")
    return found[0]


def _check_readable(h5py: Any, dataset: Any, path: Path) -> None:
    """HDF5 would give the fill value for the parts of a virtual dataset that are missing."""
    for source in dataset.virtual_sources() if dataset.is_virtual else ():
        if source.file_name != "." and not (path.parent / source.file_name).exists():
            raise FileError(f"it is incomplete: its part {source.file_name} is missing")
    settings = dataset.id.get_create_plist()
    for code, _, _, name in map(settings.get_filter, range(settings.get_nfilters())):
        if not h5py.h5z.filter_avail(code):
            raise FileError(
                f"it needs HDF5's filter {code} ({name.decode(errors='replace')}); "
                "set HDF5_PLUGIN_PATH to a folder that has it"
            )


def _plain(value: Any) -> Any:
    """As JSON would hold it, or None."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.item() if value.size == 1 else value.tolist()
    if isinstance(value, list):
        return None if None in (items := list(map(_plain, value))) else items
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str | int | float) else None


def _described(dataset: Any) -> Description:
    found = {key: _plain(dataset.attrs[key]) for key in dataset.attrs if key not in BOOKKEEPING}
    names = [x.label or (x[0].name.rpartition("/")[2] if len(x) else None) for x in dataset.dims]
    if isinstance(tags := found.pop("axistags", None), str):  # Those of ilastik and VIGRA.
        keys = [axis["key"] for axis in json.loads(tags)["axes"]]
        names = keys if len(keys) == len(names) else names
    own = {key: value for key, value in found.items() if value is not None}
    description = attributes.described(list(map(Axis.named, names)), own, dataset.dtype)
    # Zarr spells a missing value in its own way.
    return description.but(
        attributes={k: _in_json(v) for k, v in own.items() if k not in attributes.MISSING}
    )


def _in_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become the strings that Zarr has for them."""
    if isinstance(value, list):
        return list(map(_in_json, value))
    return json.dumps(value) if isinstance(value, float) and not np.isfinite(value) else value
