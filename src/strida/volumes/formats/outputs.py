"""The formats that results are written in, by the endings of their names."""

from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from strida.core.files import FileError
from strida.core.spec import Spec
from strida.volumes.description import Description, Model
from strida.volumes.formats import nifti, npy, pictures
from strida.volumes.formats.draft import Create, Draft
from strida.volumes.formats.tiff import writing as tiff
from strida.volumes.formats.zarr.creation import create_zarr
from strida.volumes.formats.zarr.ome_writing import create_ome_zarr

PREMULTIPLIED = "premultiplied"


class Format(NamedTuple):
    suffix: str
    create: Create
    # The colours that it can hold, beyond grey and RGB with plain alpha.
    colours: Collection[str] = ()

    @property
    def is_zarr(self) -> bool:
        return self.suffix.endswith(".zarr")


def _create_npy(path: Path, spec: Spec, description: Description) -> Draft:
    sink = npy.create_raw(path, spec, description.private.get("order", "C"))
    return Draft(path, sink, description)


_TIFF_COLOURS = (Model.CMYK, PREMULTIPLIED)
FORMATS = (
    Format(".npy", _create_npy),
    Format(".ome.zarr", create_ome_zarr),
    Format(".zarr", create_zarr),
    *(Format(end, tiff.create_ome_tiff, _TIFF_COLOURS) for end in (".ome.tif", ".ome.tiff")),
    *(Format(end, tiff.create_tiff, _TIFF_COLOURS) for end in (".tif", ".tiff")),
    *(Format(end, nifti.create_nifti) for end in (".nii", ".nii.gz")),
    *(
        Format(end, pictures.create_picture, [Model.CMYK] if form.name == "JPEG" else [])
        for end, form in pictures.WRITABLE.items()
    ),
)
NPY, OME_ZARR = FORMATS[:2]


def format_of(path: Path) -> Format:
    for each in FORMATS:
        if path.name.lower().endswith(each.suffix):
            return each
    raise FileError(f"the name must end in one of {', '.join(x.suffix for x in FORMATS)}")
