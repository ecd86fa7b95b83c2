"""Pictures as arrays of (height, width) or (height, width, channels)."""

import warnings
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import imageio.v3 as iio
import numpy as np
from PIL import Image, ImageOps, TiffImagePlugin, UnidentifiedImageError

from strida.cli.errors import FileError
from strida.core.dtypes import Array

LAYOUTS = ("HW", "HWC")
# Formats whose depth can be checked. Pillow opens more, but may cut them to 8 bits unnoticed.
READABLE = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "PPM")
CHANNELS = {1: "grey", 2: "grey and alpha", 3: "RGB", 4: "RGBA"}
UNSIGNED, SIGNED = 1, 2  # Values of TIFF's SampleFormat tag.


class Format(NamedTuple):
    holds: dict[str, tuple[int, ...]]  # For each data type, the numbers of channels.
    options: dict[str, Any]


_JPEG = Format({"uint8": (1, 3)}, {"quality": 95})
_TIFF = Format({"uint8": (1, 2, 3, 4), "uint16": (1,), "int32": (1,), "float32": (1,)}, {})
# Encoders clip or convert what they cannot hold, so nothing outside this table reaches one.
WRITABLE = {
    ".png": Format({"uint8": (1, 2, 3, 4), "uint16": (1,), "bool": (1,)}, {}),
    ".tif": _TIFF,
    ".tiff": _TIFF,
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": Format({"uint8": (3, 4)}, {"lossless": True, "exact": True}),
    ".bmp": Format({"uint8": (1, 3)}, {}),
    ".pgm": Format({"uint8": (1,), "uint16": (1,)}, {}),
    ".ppm": Format({"uint8": (3,)}, {}),
}


def read(file: BinaryIO) -> Array:
    """The picture as a viewer shows it: upright, and in grey or RGB, with alpha if it has any.

    It takes an open file because Pillow, given a name, maps the file and scrambles a rotated TIFF.
    """
    # Pillow warns of large pictures and odd metadata, and neither changes a pixel.
    with warnings.catch_warnings(action="ignore"), _open(file) as image:
        _require_one_frame(image)
        _require_exact_samples(image)
        _decode(image)
        pixels = np.asarray(ImageOps.exif_transpose(image).convert(_plain_mode(image)))
        # Pillow widens a 16-bit PGM to int32.
        return pixels.astype(np.uint16) if (image.format, image.mode) == ("PPM", "I") else pixels


def write(path: Path, pixels: Array, layout: str | None) -> None:
    if layout not in LAYOUTS:
        raise FileError(f"a picture needs layout HW or HWC, but the result has {layout}; use .npy")
    suffix = path.suffix.lower()
    holds, options = WRITABLE[suffix]
    channels = pixels.shape[2] if layout == "HWC" else 1
    if channels not in holds.get(pixels.dtype.name, ()):
        kind = CHANNELS.get(channels, f"{channels}-channel")
        raise FileError(f"{suffix} cannot hold {kind} pixels of type {pixels.dtype}; use .npy")
    pixels = pixels.reshape(pixels.shape[:2]) if channels == 1 else pixels
    path.write_bytes(
        iio.imwrite("<bytes>", pixels, plugin="pillow", extension=suffix, is_batch=False, **options)
    )


def _open(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=READABLE)
    except UnidentifiedImageError:
        raise FileError(
            f"it is not named .npy, nor a kind of {', '.join(READABLE)} picture that can be decoded"
        ) from None


def _decode(image: Image.Image) -> None:
    try:
        image.load()
    except OSError as error:
        raise FileError(f"it is damaged or incomplete ({error})") from error


def _require_one_frame(image: Image.Image) -> None:
    frames = getattr(image, "n_frames", 1)
    # Phones store previews and depth maps after the photo, which makes their JPEGs "MPO".
    if frames > 1 and image.format != "MPO":
        raise FileError(
            f"it has {frames} frames, which could be separate pictures or a volume; "
            "save one frame, or save them all as .npy and give --layout"
        )


def _require_exact_samples(image: Image.Image) -> None:
    if _has_deep_samples(image) and image.mode not in ("I", "I;16", "I;16B", "F"):
        raise FileError(
            "it has several channels of more than 8 bits, which would be cut to 8; "
            "save it as .npy and give --layout HWC"
        )
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))[0]
        kind = image.tag_v2.get(TiffImagePlugin.SAMPLEFORMAT, (UNSIGNED,))[0]
        if (kind, bits) in ((SIGNED, 8), (UNSIGNED, 32)):
            name = "int8" if kind == SIGNED else "uint32"
            raise FileError(f"its {name} samples would get the wrong sign; save it as .npy")


def _has_deep_samples(image: Any) -> bool:
    """Whether the file has more than 8 bits a sample, which the decoded mode does not tell."""
    if image.format == "TIFF":
        return bool(max(image.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, (1,))) > 8)
    if image.format == "PNG":
        return ";16" in image.tile[0].args
    if image.format == "PPM" and isinstance(image.tile[0].args, tuple):
        return bool(image.tile[0].args[-1] > 255)
    return False


def _plain_mode(image: Image.Image) -> str:
    if image.mode.startswith(("I", "F")):
        return image.mode
    colour = "L" if _is_grey(image) else "RGB"
    return colour + "A" if image.has_transparency_data else colour


def _is_grey(image: Image.Image) -> bool:
    if image.mode != "P":
        return image.mode in ("1", "L", "LA")
    palette = image.getpalette("RGB") or []
    return palette[0::3] == palette[1::3] == palette[2::3]
