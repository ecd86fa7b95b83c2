"""Turns the colour models that a result cannot keep into grey or RGB, with plain alpha."""

import functools

import numpy as np

from strida.core.dtypes import Array, DType
from strida.volumes.description import Colour, Description, Fact, Model
from strida.volumes.stores import Store
from strida.volumes.views import Converted

PROFILE_SPACES = {Model.GREY: b"GRAY", Model.RGB: b"RGB ", Model.CMYK: b"CMYK"}
PROFILE_SPACE_AT = slice(16, 20)  # In the header of an ICC profile.
D50_WHITE = np.array([0.96422, 1.0, 0.82521])
SRGB_FROM_XYZ_D50 = np.array(
    [
        [3.1338561, -1.6168667, -0.4906146],
        [-0.9787684, 1.9161415, 0.0334540],
        [0.0719453, -0.2289914, 1.4052427],
    ]
)


def full_scale(dtype: DType) -> float:
    """The value of an opaque alpha, or of the brightest colour."""
    return float(np.iinfo(dtype).max) if dtype.kind in "iu" else 1.0


def stored_as(values: Array, dtype: DType) -> Array:
    if dtype.kind in "iu":
        values = np.clip(np.rint(values), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return values.astype(dtype)


def _in_model(description: Description, colour: Colour) -> Description:
    """A profile describes the samples of one model only."""
    profile = description.profile
    if profile and profile[PROFILE_SPACE_AT] != PROFILE_SPACES[colour.model]:
        description = description.without(Fact.PROFILE, profile=None)
    return description.but(colour=colour)


def looked_up(store: Store) -> Store:
    """A palette image as its colours. Its missing value becomes transparent."""
    description, colour = store.description, store.description.colour
    if colour is None or colour.palette is None or colour.model is not Model.PALETTE:
        return store
    table, alphas = colour.palette[:, :3], colour.palette[:, 3:].copy()
    if description.nodata is not None and 0 <= description.nodata < len(table):
        if not alphas.size:
            alphas = np.full((len(table), 1), full_scale(table.dtype), table.dtype)
        alphas[int(description.nodata)] = 0
    model = Model.GREY if (table == table[:, :1]).all() else Model.RGB
    table = np.hstack([table[:, : Colour(model).samples], alphas])
    alpha = table.shape[1] - 1 if alphas.size else None
    if colour.alpha is not None:
        alpha = colour.alpha + table.shape[1] - 1
    plain = _in_model(description.but(nodata=None, channels=()), Colour(model, alpha))
    return Converted([store], functools.partial(_look_up, table), plain)


def _look_up(table: Array, pixels: Array) -> Array:
    colours = table.take(pixels[..., 0], axis=0, mode="clip")
    if pixels.shape[-1] == 1:
        return colours
    others = pixels[..., 1:] * (full_scale(table.dtype) / full_scale(pixels.dtype))
    return np.concat([colours, stored_as(others, table.dtype)], axis=-1)


def straightened(store: Store) -> Store:
    """With colours that are not multiplied by their alpha."""
    colour = store.description.colour
    if colour is None or not colour.is_premultiplied:
        return store
    straight = store.description.but(colour=colour._replace(is_premultiplied=False))
    return Converted([store], functools.partial(_unmultiply, colour), straight)


def _unmultiply(colour: Colour, pixels: Array) -> Array:
    alpha, result = pixels[..., colour.alpha, None].astype(np.float64), pixels.copy()
    gain = np.divide(full_scale(pixels.dtype), alpha, out=np.ones_like(alpha), where=alpha > 0)
    result[..., : colour.samples] = stored_as(pixels[..., : colour.samples] * gain, pixels.dtype)
    return result


def without_inks(store: Store) -> Store:
    """CMYK as RGB, by the plain formula that needs no profile."""
    colour = store.description.colour
    if colour is None or colour.model is not Model.CMYK:
        return store
    rgb = Colour(Model.RGB, None if colour.alpha is None else colour.alpha - 1)
    plain = _in_model(store.description.but(channels=()), rgb)
    return Converted([straightened(store)], _from_inks, plain)


def _from_inks(pixels: Array) -> Array:
    white = full_scale(pixels.dtype)
    light = white - pixels[..., :4].astype(np.float64)
    rgb = stored_as(light[..., :3] * light[..., 3:] / white, pixels.dtype)
    return np.concat([rgb, pixels[..., 4:]], axis=-1)


def from_lab(is_signed: bool, pixels: Array) -> Array:
    """Unsigned L*a*b* samples as sRGB. `is_signed` says that a* and b* are two's complement."""
    bits = 8 * pixels.dtype.itemsize
    chroma = pixels[..., 1:3].astype(np.float64)
    chroma = (chroma + is_signed * 2 ** (bits - 1)) % 2**bits / 2 ** (bits - 8) - 128
    y = (pixels[..., 0] * (100 / full_scale(pixels.dtype)) + 16) / 116
    roots = np.stack([y + chroma[..., 0] / 500, y, y - chroma[..., 1] / 200], axis=-1)
    xyz = np.where(roots > 6 / 29, roots**3, 3 * (6 / 29) ** 2 * (roots - 4 / 29)) * D50_WHITE
    linear = np.clip(xyz @ SRGB_FROM_XYZ_D50.T, 0, 1)
    rgb = np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)
    return np.concat(
        [stored_as(rgb * full_scale(pixels.dtype), pixels.dtype), pixels[..., 3:]], axis=-1
    )
