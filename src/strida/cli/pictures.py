"""Pictures as arrays of (height, width) or (height, width, channels)."""

import io
import warnings
from typing import Any, BinaryIO, NamedTuple

import imagecodecs
import imageio.v3 as iio
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from strida.core.dtypes import Array
from strida.core.files import FileError
from strida.core.spec import Spec

LAYOUTS = ("HW", "HWC")
# Formats whose depth can be checked. Pillow opens more, but may cut them to 8 bits unnoticed.
READABLE = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF", "PPM")
CHANNELS = {1: "grey", 2: "grey and alpha", 3: "RGB", 4: "RGBA"}


class Format(NamedTuple):
    holds: dict[str, tuple[int, ...]]  # For each data type, the numbers of channels.
    options: dict[str, Any]


_JPEG = Format({"uint8": (1, 3)}, {"quality": 95})
# Encoders clip or convert what they cannot hold, so nothing outside this table reaches one.
WRITABLE = {
    ".png": Format({"uint8": (1, 2, 3, 4), "uint16": (1, 2, 3, 4), "bool": (1,)}, {}),
    ".jpg": _JPEG,
    ".jpeg": _JPEG,
    ".webp": Format({"uint8": (3, 4)}, {"lossless": True, "exact": True}),
    ".bmp": Format({"uint8": (1, 3)}, {}),
    ".pgm": Format({"uint8": (1,), "uint16": (1,)}, {}),
    ".ppm": Format({"uint8": (3,)}, {}),
}


def read(file: BinaryIO, keeps_palette: bool) -> tuple[Array, list[int] | None]:
    """The picture as a viewer shows it: upright, and in grey or RGB, with alpha if it has any.

    With `keeps_palette`, a palette picture gives its indices and that palette.
    It takes an open file because Pillow, given a name, maps the file and scrambles a rotated TIFF.
    """
    # Pillow warns of large pictures and odd metadata, and neither changes a pixel.
    with warnings.catch_warnings(action="ignore"), _open(file) as image:
        _require_one_frame(image)
        if _has_deep_colours(image):
            return _read_deep_colours(image, file), None
        image.load()
        if keeps_palette and image.mode == "P":
            return np.asarray(ImageOps.exif_transpose(image)), image.getpalette()
        pixels = np.asarray(ImageOps.exif_transpose(image).convert(_plain_mode(image)))
        # Pillow widens a 16-bit PGM to int32.
        is_widened = (image.format, image.mode) == ("PPM", "I")
        return pixels.astype(np.uint16) if is_widened else pixels, None


def check_writable(suffix: str, spec: Spec, layout: str) -> None:
    if layout not in LAYOUTS:
        raise FileError(f"a picture needs layout HW or HWC, but the result has {layout}; use .npy")
    channels = spec.shape[2] if layout == "HWC" else 1
    if channels not in WRITABLE[suffix].holds.get(spec.dtype.name, ()):
        kind = CHANNELS.get(channels, f"{channels}-channel")
        raise FileError(f"{suffix} cannot hold {kind} pixels of type {spec.dtype}; use .npy")


def encode(suffix: str, pixels: Array, palette: list[int] | None = None) -> bytes:
    """The content of a file. Pillow, if it wrote one itself, would overlook a full disk."""
    pixels = np.ascontiguousarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if palette and suffix in (".bmp", ".png"):
        (image := Image.fromarray(pixels)).putpalette(palette)
        image.save(content := io.BytesIO(), format=suffix[1:])
        return content.getvalue()
    if pixels.ndim == 3 and pixels.dtype == np.uint16:
        return bytes(imagecodecs.png_encode(pixels))
    options = WRITABLE[suffix].options
    encoded: bytes = iio.imwrite(
        "<bytes>", pixels, plugin="pillow", extension=suffix, is_batch=False, **options
    )
    return encoded


def _open(file: BinaryIO) -> Image.Image:
    try:
        return Image.open(file, formats=READABLE)
    except UnidentifiedImageError:
        raise FileError(
            f"it is not named .npy, nor a kind of {', '.join(READABLE)} picture that can be "
            "decoded; it may be damaged or incomplete"
        ) from None
    except Image.DecompressionBombError as error:
        raise FileError(str(error)) from None


def _require_one_frame(image: Image.Image) -> None:
    frames = getattr(image, "n_frames", 1)
    # Phones store previews and depth maps after the photo, which makes their JPEGs "MPO".
    if frames > 1 and image.format != "MPO":
        raise FileError(
            f"it has {frames} frames, which could be separate pictures or a volume; "
            "save one frame, or save them all as TIFF or .npy"
        )


def _has_deep_colours(image: Any) -> bool:
    """Whether it has several channels of more than 8 bits, which Pillow would cut to 8."""
    if image.mode.startswith(("I", "F")):
        return False
    if image.format == "PPM" and isinstance(image.tile[0].args, tuple):
        return bool(image.tile[0].args[-1] > 255)
    return image.format == "PNG" and ";16" in image.tile[0].args


def _read_deep_colours(image: Image.Image, file: BinaryIO) -> Array:
    if image.format != "PNG":
        raise FileError(
            "its colours have more than 8 bits, which would be cut; save it as PNG or TIFF"
        )
    # Each channel takes the picture's EXIF data along, so that Pillow turns it upright.
    exif, _ = image.getexif().tobytes(), file.seek(0)
    channels = [
        Image.fromarray(each) for each in np.moveaxis(imagecodecs.png_decode(file.read()), 2, 0)
    ]
    for channel in channels:
        channel.info["exif"] = exif
    return np.stack([np.asarray(ImageOps.exif_transpose(each)) for each in channels], axis=2)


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
