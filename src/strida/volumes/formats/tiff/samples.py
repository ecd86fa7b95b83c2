"""Makes the samples of a TIFF plain: of whole bytes, with black at zero, and not in L*a*b*."""

import functools

import numpy as np
from tifffile import PHOTOMETRIC, PREDICTOR, TiffPage

from strida.core.dtypes import Array
from strida.volumes import colours
from strida.volumes.description import Colour, Fact, Model
from strida.volumes.stores import Store
from strida.volumes.views import Converted

LAB = (PHOTOMETRIC.CIELAB, PHOTOMETRIC.ICCLAB)


def plain(store: Store, page: TiffPage) -> Store:
    description, bits = store.description, page.bitspersample
    if not isinstance(bits, int):  # tifffile has widened those of different depths.
        return store
    if page.predictor == PREDICTOR.HORIZONTAL and bits < 8 * store.dtype.itemsize:
        store = Converted([store], functools.partial(_wrapped, bits), description)
    if description.model is Model.PALETTE:
        return Converted([store], _as_bytes, description) if bits == 1 else store
    # A raster's few bits count classes, and its white at zero is only a way to show them.
    if description.placement is not None or description.nodata is not None:
        return Converted([store], _as_bytes, description) if bits == 1 else store
    # tifffile marks all bools as white at zero, and inverting a mask would select the rest.
    if bits == 1 and page.is_shaped and not store.is_picture:
        return store
    if page.photometric == PHOTOMETRIC.MINISWHITE and "imagej" not in description.private:
        store = Converted([store], functools.partial(_inverted, bits), description)
    if bits < 8 and (store.is_picture or bits > 1):
        store = Converted([store], functools.partial(_widened, bits), description)
    if page.photometric in LAB and page.samplesperpixel >= 3 and store.dtype.kind == "u":
        rgb = Colour(Model.RGB, description.colour.alpha if description.colour else None)
        convert = functools.partial(colours.from_lab, page.photometric == PHOTOMETRIC.CIELAB)
        plain_rgb = description.without(Fact.PROFILE, profile=None, colour=rgb)
        store = Converted([store], convert, plain_rgb)
    return store


def _wrapped(bits: int, pixels: Array) -> Array:
    """tifffile adds up the differences of a predictor in a wider type, where they do not wrap."""
    return np.asarray(pixels & (2**bits - 1))


def _as_bytes(pixels: Array) -> Array:
    return pixels.astype(np.uint8)


def _inverted(bits: int, pixels: Array) -> Array:
    result, grey = pixels.copy(), pixels[..., 0]
    if pixels.dtype.kind == "f":
        result[..., 0] = 1 - grey
    else:
        result[..., 0] = 2**bits - 1 - grey if pixels.dtype.kind == "u" else ~grey
    return result


def _widened(bits: int, pixels: Array) -> Array:
    levels = np.rint(np.linspace(0, 255, 2**bits)).astype(np.uint8)
    return levels.take(pixels.astype(np.uint8, copy=False))
