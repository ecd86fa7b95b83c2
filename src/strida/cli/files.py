"""Opening the files that the commands read."""

import zipfile
from pathlib import Path

import numpy as np

from strida.chunked.jobs import Box, key_of
from strida.cli import pictures
from strida.core.dtypes import Array
from strida.core.files import FileError, decoding, file_errors
from strida.volumes import ome_zarr, stores, tiff, tiff_checks, zarr_arrays
from strida.volumes.stamps import check_stamps, stamps_of
from strida.volumes.stores import Store
from strida.volumes.zarr_arrays import ZarrArray


class Picture(Store):
    """It is decoded whole, so each worker would need all of it."""

    def __init__(self, path: Path, keeps_palette: bool) -> None:
        with path.open("rb") as file, decoding():
            self.pixels, self.palette = pictures.read(file, keeps_palette)
        super().__init__(path, self.pixels.shape, self.pixels.dtype)
        self.axes = "HWC"[: self.pixels.ndim]

    def _read(self, box: Box) -> Array:
        return self.pixels[key_of(box)]


def open_input(path: Path, layout: str | None = None, keeps_palette: bool = False) -> Store:
    """With a layout that is not a picture's, a TIFF is taken as it is stored."""
    with file_errors("read", path):
        if path.is_dir():
            array = _open_zarr(path)
            array.watch()
            return array
        stamps = stamps_of([path])  # Before the header is read, which they must vouch for too.
        try:
            store = _open_file(path, layout, keeps_palette)
        finally:
            check_stamps(stamps)
        store.stamps |= stamps
        return store


def _open_file(path: Path, layout: str | None, keeps_palette: bool) -> Store:
    if path.suffix.lower() == ".npy":
        return stores.open_npy(path)
    if tiff.is_tiff(path):
        tiff_checks.check_extents(path)
        as_picture = layout in (None, *pictures.LAYOUTS)
        with decoding():
            if not (as_picture and tiff.needs_pillow(path)):
                return tiff.open_tiff(path, as_picture)
    return Picture(path, keeps_palette)


def _open_zarr(path: Path) -> ZarrArray:
    if not ome_zarr.is_array(path):
        if "multiscales" not in ome_zarr.Group(path).ome:
            raise FileError("it is a folder, but neither a Zarr array nor an OME-Zarr image")
        return ome_zarr.Image(path).level(0)
    array = ZarrArray(path)
    unnamed = {1: "L", 2: "HW", 3: f"{stores.UNKNOWN_AXIS}HW"}.get(len(array.shape))
    array.axes = zarr_arrays.axes_named(array.names) or unnamed
    return array


def read_npz(path: Path) -> dict[str, Array]:
    arrays = {}
    with file_errors("read", path), decoding(), zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            with archive.open(name) as member:
                arrays[name.removesuffix(".npy")] = np.lib.format.read_array(member)
                if member.read(1):  # Its checksum is compared only at its end.
                    raise ValueError(f"{name} is longer than its header says")
    return arrays
