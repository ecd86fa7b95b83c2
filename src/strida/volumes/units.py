"""Units of length and time, under the names that OME-Zarr gives them."""

from typing import NamedTuple


class Unit(NamedTuple):
    size: float  # In the base unit.
    base: str
    symbol: str  # As OME-XML writes it.
    spellings: tuple[str, ...] = ()


UNITS = {
    "picometer": Unit(1e-12, "meter", "pm"),
    "angstrom": Unit(1e-10, "meter", "Å", ("\\u00C5", "\u212b")),
    "nanometer": Unit(1e-9, "meter", "nm"),
    "micrometer": Unit(1e-6, "meter", "µm", ("um", "micron", "\\u00B5m", "\u03bcm")),
    "millimeter": Unit(1e-3, "meter", "mm"),
    "centimeter": Unit(1e-2, "meter", "cm"),
    "inch": Unit(0.0254, "meter", "in", ("inches",)),
    "foot": Unit(0.3048, "meter", "ft"),
    "meter": Unit(1.0, "meter", "m", ("metre",)),
    "kilometer": Unit(1e3, "meter", "km"),
    "nanosecond": Unit(1e-9, "second", "ns"),
    "microsecond": Unit(1e-6, "second", "µs", ("us", "usec")),
    "millisecond": Unit(1e-3, "second", "ms", ("msec",)),
    "second": Unit(1.0, "second", "s", ("sec",)),
    "minute": Unit(60.0, "second", "min"),
    "hour": Unit(3600.0, "second", "h", ("hr",)),
    "day": Unit(86400.0, "second", "d"),
}
_NAMES = {
    word: name
    for name, unit in UNITS.items()
    for spelling in (name, unit.symbol, *unit.spellings)
    for word in (spelling, *([f"{spelling}s"] if len(spelling) > 2 else []))
}
_NO_UNIT = ("", "pixel", "pixels", "unknown", "reference frame")


def named(word: object) -> str | None:
    """A word that is not known stays as it is."""
    text = "" if word is None else str(word).strip()
    return None if text in _NO_UNIT else _NAMES.get(text, text)


def converted(value: float, unit: str | None, wanted: str | None) -> float | None:
    """None if the one unit cannot be given in the other."""
    if unit == wanted:
        return value
    if unit not in UNITS or wanted not in UNITS or UNITS[unit].base != UNITS[wanted].base:
        return None
    return value * UNITS[unit].size / UNITS[wanted].size
