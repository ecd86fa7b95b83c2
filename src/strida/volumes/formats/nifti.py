"""NIfTI images. nibabel reads and writes the header, and the voxels are plain bytes after it."""

import functools
import gzip
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from strida.core.dtypes import Array
from strida.core.files import FileError, decoding
from strida.core.spec import Spec
from strida.volumes import units
from strida.volumes.description import (
    CHANNELS,
    SAMPLES,
    TIME,
    UNKNOWN,
    Axis,
    Colour,
    Description,
    Fact,
    Model,
    Scaling,
    Step,
)
from strida.volumes.formats.draft import Draft, in_order
from strida.volumes.raw import RawFile
from strida.volumes.stamps import stamps_of
from strida.volumes.stores import Store, from_extra
from strida.volumes.views import rearranged

SUFFIXES = (".nii", ".nii.gz", ".hdr", ".img")
ROLES = ("X", "Y", "Z", TIME, CHANNELS)
SPACE_UNITS = {"meter": "meter", "millimeter": "mm", "micrometer": "micron"}
TIME_UNITS = {"second": "sec", "millisecond": "msec", "microsecond": "usec"}
LABELS, NEURO_NAMES, ALIGNED = 1002, 1003, 2  # Codes of intents, and of a coordinate system.
LARGEST_NIFTI_1_SIZE, GZIP_LEVEL, COPIED_BYTES = 2**15 - 1, 1, 2**20


class Forms(NamedTuple):
    """The two maps from a voxel's index to the world. Each has a code, which is 0 if unset."""

    qform: tuple[Array, int]
    sform: tuple[Array, int]

    def resampled(self, steps: Mapping[str, Step]) -> "Forms":
        strides, firsts = zip(*(steps.get(role, Step()) for role in "XYZ"), strict=True)
        to_input = np.diag([*strides, 1.0])
        to_input[:3, 3] = firsts
        return Forms(*((affine @ to_input, code) for affine, code in self))


def open_nifti(path: Path, scratch: Callable[[], Path]) -> Store:
    """A compressed file can only be read from its start, so it is unpacked into `scratch()`."""
    nibabel = from_extra("nibabel", "formats")
    with decoding():
        image = nibabel.load(path, mmap=False)
        if not isinstance(image, nibabel.Nifti1Pair):
            raise FileError(f"it holds a {type(image).__name__}, not a NIfTI volume")
        files = {Path(each.filename) for each in image.file_map.values()}
        stamps, voxels = stamps_of(files), Path(image.file_map["image"].filename)
        if voxels.suffix.lower() == ".gz":
            with gzip.open(voxels) as packed, (voxels := scratch() / "voxels").open("wb") as file:
                shutil.copyfileobj(packed, file, COPIED_BYTES)
    description, proxy = _described(image), image.dataobj
    shape, dtype, samples = proxy.shape, proxy.dtype, len(proxy.dtype.names or ())
    if samples:  # Its colours are the innermost axis.
        shape, dtype, axes = (samples, *shape), np.dtype("u1"), (Axis(SAMPLES), *description.axes)
        description = description.but(axes=axes, colour=Colour(Model.RGB, {4: 3}.get(samples)))
    store = RawFile(voxels, proxy.offset, shape, dtype, "F")
    store.name, store.stamps, store.description = path, stamps, description
    store.check_length()
    return rearranged(store, [*range(1, len(shape)), 0]) if samples else store


def _described(image: Any) -> Description:
    header, affine = image.header, image.affine
    space_unit, time_unit = map(units.named, header.get_xyzt_units())
    axes = [Axis(ROLES[n] if n < len(ROLES) else UNKNOWN) for n in range(len(image.shape))]
    for n, step in enumerate(affine[:3, :3].T[: len(axes)]):
        if length := float(np.linalg.norm(step)):
            axes[n] = axes[n].calibrated(length, space_unit, affine[:3, 3] @ step / length)
    if len(axes) > 3:
        axes[3] = axes[3].calibrated(float(header["pixdim"][4]), time_unit, header["toffset"])
    qform, sform = header.get_qform(coded=True), header.get_sform(coded=True)
    # With neither set, readers centre the image, which would move a result of another size.
    sform = sform if qform[1] or sform[1] else (affine, ALIGNED)
    return Description(
        tuple(axes),
        Colour(Model.GREY),
        holds_labels=int(header["intent_code"]) in (LABELS, NEURO_NAMES),
        scalings=(Scaling(float(image.dataobj.slope), float(image.dataobj.inter)),),
        placement=Forms(*((form if code else affine, int(code)) for form, code in (qform, sform))),
        private={"nifti": header},
    )


def create_nifti(path: Path, spec: Spec, description: Description) -> Draft:
    description = description.with_others_as_time()
    roles = description.roles.replace(SAMPLES, CHANNELS) if not _is_rgb(spec, description) else ""
    if len(set(roles)) < len(roles) or not set(description.roles) <= {*ROLES, SAMPLES}:
        raise FileError(f"NIfTI cannot hold the axes {description.roles}; use .zarr")
    ranked = (SAMPLES, *ROLES) if _is_rgb(spec, description) else (*ROLES, SAMPLES)
    return in_order(_create, ranked, path, spec, description)


def _is_rgb(spec: Spec, description: Description) -> bool:
    if description.model is not Model.RGB or SAMPLES not in description.roles:
        return False
    return spec.dtype == np.uint8 and spec.shape[description.roles.index(SAMPLES)] in (3, 4)


def _create(path: Path, spec: Spec, description: Description) -> Draft:
    header, kept = _header_of(spec, description)
    plain = path.with_suffix("") if path.suffix == ".gz" else path
    with plain.open("wb") as file:
        header.write_to(file)
        file.truncate(header.get_data_offset() + spec.nbytes)
    dtype = spec.dtype.newbyteorder(header.endianness)
    sink = RawFile(plain, header.get_data_offset(), spec.shape, dtype, "F")
    finish = None if plain == path else functools.partial(_compress, plain, path)
    return Draft(path, sink, description, kept, finish)


def _compress(plain: Path, path: Path) -> None:
    with plain.open("rb") as source, path.open("wb") as file:
        with gzip.GzipFile("", "wb", GZIP_LEVEL, file, mtime=0) as packed:
            shutil.copyfileobj(source, packed, COPIED_BYTES)


def _header_of(spec: Spec, description: Description) -> tuple[Any, set[Fact]]:
    nibabel, old = from_extra("nibabel", "formats"), description.private.get("nifti")
    is_large = max(spec.shape) > LARGEST_NIFTI_1_SIZE or isinstance(old, nibabel.Nifti2Header)
    header = (nibabel.Nifti2Header if is_large else nibabel.Nifti1Header).from_header(old)
    header["magic"], header["vox_offset"] = header.single_magic, 0
    sizes = dict(zip(description.roles, spec.shape, strict=True))
    dtype: Any = spec.dtype
    if _is_rgb(spec, description):
        dtype = np.dtype([(name, "u1") for name in "RGBA"[: sizes.pop(SAMPLES)]])
    elif SAMPLES in sizes:
        sizes[CHANNELS] = sizes.pop(SAMPLES)
    if dtype is spec.dtype and dtype not in nibabel.nifti1.data_type_codes.value_set("dtype"):
        raise FileError(f"NIfTI cannot hold {spec.dtype}; use .zarr")
    header.set_data_dtype(dtype)
    header.set_data_shape([sizes.get(x, 1) for x in ROLES[: max(map(ROLES.index, sizes)) + 1]])
    if old is not None and old.get_data_shape() != header.get_data_shape():
        for key in ("slice_code", "slice_start", "slice_end", "slice_duration"):
            header[key] = 0  # The timing of the slices that were scanned.
    kept = _set_geometry(header, description)
    scalings = set(description.scalings)
    header.set_slope_inter(*(scalings.pop() if len(scalings) == 1 else Scaling()))
    if description.holds_labels and old is None:
        header["intent_code"] = LABELS
    elif not description.holds_labels and int(header["intent_code"]) in (LABELS, NEURO_NAMES):
        header.set_intent("none")
    return header, kept | (set() if scalings else {Fact.SCALING})


def _set_geometry(header: Any, description: Description) -> set[Fact]:
    axes, time = [description.axis(role) for role in "XYZ"], description.axis(TIME)
    kept, unit = {Fact.SPACING, Fact.ORIGIN, Fact.INTERVAL}, axes[0].unit
    if unit in units.UNITS and unit not in SPACE_UNITS:
        unit = "micrometer" if units.UNITS[unit].size < 1e-6 else "millimeter"
    if isinstance(forms := description.placement, Forms):
        kept.add(Fact.PLACEMENT)
    else:
        gains = np.array([units.converted(1, axis.unit, unit) or 1 for axis in axes])
        affine = np.diag([*(gains * [axis.spacing for axis in axes]), 1])
        affine[:3, 3] = gains * [axis.origin for axis in axes]
        forms = Forms((affine, ALIGNED), (affine, ALIGNED))
    header.set_qform(*forms.qform)
    header.set_sform(*forms.sform)
    time_unit = "second" if time.unit in units.UNITS and time.unit not in TIME_UNITS else time.unit
    if time.is_calibrated:
        gain = units.converted(1, time.unit, time_unit) or 1
        header["pixdim"][4], header["toffset"] = time.spacing * gain, time.origin * gain
    if "nifti" not in description.private:
        header.set_xyzt_units(SPACE_UNITS.get(str(unit)), TIME_UNITS.get(str(time_unit)))
    return kept
