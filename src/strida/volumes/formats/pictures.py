"""PNG, JPEG and other pictures, as arrays of (height, width) or (height, width, samples)."""

import functools
import io
import logging
import struct
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError

from strida.core.dtypes import Array
from strida.core.files import FileError, decoding
from strida.core.spec import Spec
from strida.volumes import colours, units
from strida.volumes.description import Axis, Colour, Description, Fact, Model
from strida.volumes.formats import npy
from strida.volumes.formats.draft import Draft, in_order
from strida.volumes.formats.tiff import geotiff
from strida.volumes.formats.tiff.planes import FLIPS
from strida.volumes.formats.tiff.tags import PLACEHOLDER_DPI
from strida.volumes.stores import InMemory, Store

# Formats whose depth can be checked. Pillow opens more, but may cut them to 8 bits unnoticed.
READABLE = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "PPM")
KINDS = {1: "grey", 2: "grey and alpha", 3: "RGB", 4: "RGBA"}
PNG_HEADER_BYTES = 33  # Its signature and its first chunk.

# Without a handler, libpng's remarks on harmless oddities would go to standard error.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())


class Format(NamedTuple):
    name: str  # Pillow's.
    holds: dict[str, tuple[int, ...]]  # For each data type, the numbers of samples.
    facts: tuple[Fact, ...] = ()
    options: tuple[tuple[str, object], ...] = ()


_ANY = (1, 2, 3, 4)
_JPEG = Format("JPEG", {"uint8": (1, 3)}, (Fact.PROFILE, Fact.SPACING), (("quality", 95),))
# Encoders clip or convert what they cannot hold, so nothing outside this table reaches one.
WRITABLE = {
    ".png": Format(
        "PNG",
        {"uint8": _ANY, "uint16": _ANY, "bool": (1,)},
        (Fact.PROFILE, Fact.SPACING, Fact.PALETTE),
    ),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": Format(
        "WEBP", {"uint8": (3, 4)}, (Fact.PROFILE,), (("lossless", True), ("exact", True))
    ),
    ".bmp": Format("BMP", {"uint8": (1, 3)}, (Fact.SPACING, Fact.PALETTE)),
    ".pgm": Format("PPM", {"uint8": (1,), "uint16": (1,)}),
    ".ppm": Format("PPM", {"uint8": (3,)}),
}


@contextmanager
def _opened(file: BinaryIO) -> Iterator[Image.Image]:
    # Pillow warns of large pictures and odd metadata, and neither changes a pixel.
    with decoding(), warnings.catch_warnings(action="ignore"):
        try:
            image = Image.open(file, formats=READABLE)
        except UnidentifiedImageError:
            raise FileError(
                f"it is not named .npy or .nii, nor a kind of TIFF, HDF5, {', '.join(READABLE)} "
                "file that can be decoded; it may be damaged or incomplete"
            ) from None
        except Image.DecompressionBombError as error:
            raise FileError(str(error)) from None
        yield image


def outline(path: Path) -> str:
    """Its size and its kind of pixels, without decoding them."""
    with path.open("rb") as file, _opened(file) as image:
        return f"{image.width} by {image.height} pixels of mode {image.mode}"


def open_picture(path: Path) -> Store:
    """The picture is upright, and has an alpha sample if any of it can be transparent."""
    content = path.read_bytes()
    with _opened(io.BytesIO(content)) as image:
        image.verify()  # Decoding does not compare a PNG's checksums.
    with _opened(io.BytesIO(content)) as image:
        _require_one_frame(image)
        pixels, colour = _decoded(image, content)
        orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
        pixels = np.flip(pixels, tuple(map("YX".index, FLIPS.get(orientation, ""))))
        dpi = [float(x) for x in image.info.get("dpi", (0, 0))]
        if orientation in (5, 6, 7, 8):
            pixels, dpi = pixels.swapaxes(0, 1), dpi[::-1]
        own = {
            key: image.info[key] for key in ("gamma", "chromaticity", "srgb") if key in image.info
        }
        profile = image.info.get("icc_profile") or None
    axes = [Axis(role) for role in "YXS"[: pixels.ndim]]
    if all(dpi) and round(dpi[0]) not in PLACEHOLDER_DPI:
        axes[:2] = (x.calibrated(1 / n, "inch") for x, n in zip(axes, dpi[::-1], strict=False))
    store = InMemory(path, np.ascontiguousarray(pixels))
    description = Description(tuple(axes), colour, profile, private={"png": own})
    description = geotiff.with_world_file(description, path)
    store.description = geotiff.with_side_files(description, path, pixels.dtype)
    store.is_picture = True
    return store


def _require_one_frame(image: Image.Image) -> None:
    frames = getattr(image, "n_frames", 1)
    # Phones store previews and depth maps after the photo, which makes their JPEGs "MPO".
    if frames > 1 and image.format != "MPO":
        raise FileError(
            f"it has {frames} frames, which could be separate pictures or a volume; "
            "save one frame, or save them all as TIFF or .npy"
        )


def _decoded(image: Any, content: bytes) -> tuple[Array, Colour]:
    if image.mode == "P":
        return np.asarray(image), Colour(Model.PALETTE, palette=_palette_of(image))
    if image.mode == "CMYK":
        return np.asarray(image), Colour(Model.CMYK)
    arguments = image.tile[0].args if image.tile else ""
    # Pillow cuts deep colours to 8 bits, and misses a transparent value of fewer or more.
    if image.format == "PNG" and (";16" in arguments or "transparency" in image.info):
        pixels = imagecodecs.png_decode(content)
    elif image.format == "PPM" and isinstance(arguments, tuple) and image.mode in ("I", "RGB"):
        pixels = _netpbm_samples(image, content) if arguments[-1] > 255 else np.asarray(image)
    elif image.mode in ("I", "F"):  # Pillow widens a 16-bit PGM.
        pixels = np.asarray(image, np.uint16 if image.mode == "I" else np.float32)
    else:
        plain = "L" if image.mode in ("1", "L", "LA") else "RGB"
        pixels = np.asarray(image.convert(plain + "A" * image.has_transparency_data))
    samples = pixels.shape[2] if pixels.ndim == 3 else 1
    return pixels, Colour(Model.RGB if samples > 2 else Model.GREY, {2: 1, 4: 3}.get(samples))


def _netpbm_samples(image: Any, content: bytes) -> Array:
    """Pillow would stretch samples of two bytes to the full range, or cut them to one."""
    shape = (image.height, image.width, *([3] if image.mode == "RGB" else []))
    raster, count = content[image.tile[0].offset :], int(np.prod(shape))
    if image.tile[0].codec_name == "ppm_plain":
        return np.array(raster.split()[:count], np.uint16).reshape(shape)
    return np.frombuffer(raster, ">u2", count).astype(np.uint16).reshape(shape)


def _palette_of(image: Image.Image) -> Array:
    """With an entry for every byte, since a file may use indices that it gives no colour."""
    mode = "RGBA" if image.has_transparency_data else "RGB"
    image.apply_transparency()
    entries = np.array(image.getpalette(mode), np.uint8).reshape(-1, len(mode))
    blank = np.array([0, 0, 0, 255][: len(mode)], np.uint8)
    return np.vstack([entries, np.tile(blank, (256 - len(entries), 1))])


def create_picture(path: Path, spec: Spec, description: Description) -> Draft:
    """The pixels are gathered in a plain file, and encoded at the end."""
    roles = description.roles
    if sorted(roles.replace("C", "S")) not in (["X", "Y"], ["S", "X", "Y"]) or (
        description.colour is None and not roles.startswith("YX")
    ):
        layout = description.layout
        raise FileError(f"a picture needs layout HW or HWC, but the result has {layout}; use .npy")
    return in_order(_create, ("Y", "X", "SC"), path, spec, description)


def _create(path: Path, spec: Spec, description: Description) -> Draft:
    """A palette that the format cannot hold is applied, or its indices would show as greys."""
    form = WRITABLE[path.suffix]
    sink: Store = npy.create_raw(path.with_suffix(".npy"), spec, "C")
    sink.description = description
    pixels, kept = sink, set(form.facts)
    if not _holds_palette(form, spec, description.colour):
        kept.discard(Fact.PALETTE)
        pixels = colours.looked_up(sink)
    _check_fit(path.suffix, pixels.spec, pixels.description)
    options = dict(form.options)
    if pixels.description.profile and Fact.PROFILE in kept:
        options["icc_profile"] = pixels.description.profile
    if (dpi := _dpi_of(description, form)) and Fact.SPACING in kept:
        options["dpi"] = dpi
    else:
        kept.discard(Fact.SPACING)
    palette = description.colour.palette if description.colour and Fact.PALETTE in kept else None
    finish = functools.partial(_write, path, pixels, pixels.description, palette, options)
    return Draft(path, sink, description, kept, finish)


def _dpi_of(description: Description, form: Format) -> list[float] | None:
    sizes = [units.converted(x.spacing, x.unit, "inch") for x in map(description.axis, "XY")]
    most = 2**16 - 1 if form is _JPEG else 2**31 * 0.0254  # The others count by the metre.
    dpi = [1 / size for size in sizes if size and 1 <= 1 / size <= most]
    return dpi if len(dpi) == 2 else None


def _check_fit(suffix: str, spec: Spec, description: Description) -> None:
    form, colour = WRITABLE[suffix], description.colour
    samples = spec.shape[2] if len(spec.shape) == 3 else 1
    is_cmyk = description.model is Model.CMYK and (spec.dtype.name, samples) == ("uint8", 4)
    if not is_cmyk and samples not in form.holds.get(spec.dtype.name, ()):
        kind = KINDS.get(samples, f"{samples}-channel")
        raise FileError(f"{suffix} cannot hold {kind} pixels of type {spec.dtype}; use .npy")
    has_bands = colour is not None and samples in (2, 4) and colour.alpha != samples - 1
    if description.model is Model.OTHER or (has_bands and not is_cmyk):
        raise FileError(f"{suffix} would take its samples for {KINDS[samples]}; use .tif")


def _holds_palette(form: Format, spec: Spec, colour: Colour | None) -> bool:
    if colour is None or colour.palette is None or Fact.PALETTE not in form.facts:
        return False
    is_plain = spec.dtype == colour.palette.dtype == np.uint8 and len(spec.shape) == 2
    return is_plain and (form.name == "PNG" or colour.palette.shape[1] == 3)


def _write(
    path: Path,
    sink: Store,
    description: Description,
    palette: Array | None,
    options: dict[str, Any],
) -> None:
    """It is encoded in memory, since Pillow would overlook a full disk."""
    pixels, name = sink.read(sink.whole), WRITABLE[path.suffix].name
    pixels = pixels[..., 0] if pixels.shape[2:] == (1,) else pixels
    if name != "PNG":
        content = _encoded(pixels, name, description, palette, options)
    else:
        if pixels.ndim == 3 and pixels.dtype == np.uint16:
            content = bytes(imagecodecs.png_encode(pixels))
        else:
            content = _encoded(pixels, name, description, palette, {})
        chunks = io.BytesIO()
        for kind, data in _png_chunks(description.private.get("png", {}), options):
            PngImagePlugin.putchunk(chunks, kind, data)
        content = content[:PNG_HEADER_BYTES] + chunks.getvalue() + content[PNG_HEADER_BYTES:]
    path.write_bytes(content)


def _encoded(
    pixels: Array,
    name: str,
    description: Description,
    palette: Array | None,
    options: dict[str, Any],
) -> bytes:
    image = Image.fromarray(pixels)
    if description.model is Model.CMYK:
        image = Image.frombytes("CMYK", image.size, pixels.tobytes())
    if palette is not None:
        image.putpalette(palette[:256].tobytes(), "RGBA"[: palette.shape[1]])
    image.save(content := io.BytesIO(), name, **options)
    return content.getvalue()


def _png_chunks(own: dict[str, Any], options: dict[str, Any]) -> Iterator[tuple[bytes, bytes]]:
    """Those that say how to show the pixels, which the encoder of deep colours cannot write."""
    if "icc_profile" in options:
        yield b"iCCP", b"ICC profile\0\0" + zlib.compress(options["icc_profile"])
    elif "srgb" in own:
        yield b"sRGB", bytes([own["srgb"]])
    if "gamma" in own:
        yield b"gAMA", struct.pack(">I", round(own["gamma"] * 1e5))
    if "chromaticity" in own:
        yield b"cHRM", struct.pack(">8I", *(round(x * 1e5) for x in own["chromaticity"]))
    if "dpi" in options:
        yield b"pHYs", struct.pack(">IIB", *(round(x / 0.0254) for x in options["dpi"]), 1)
