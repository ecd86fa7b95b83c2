"""Option values as they are typed, such as `3,2` and `0:1`. The library checks their meaning."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from strida.core.dtypes import Number
from strida.core.pool_config import PADDING_NAMES, Padding, Sizes
from strida.functions.pooling.downsampling import REDUCERS
from strida.volumes.factors import Factors
from strida.volumes.levels import OWN

Scheduler = Annotated[
    str | None, typer.Option(metavar="ADDRESS", help="Run on the workers of this Dask scheduler.")
]


def sizes(text: str) -> Sizes:
    try:
        numbers = tuple(int(part) for part in text.split(","))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not like 3, or 3,2 for each axis") from None
    return numbers[0] if len(numbers) == 1 else numbers


def padding(text: str) -> Padding:
    if text in PADDING_NAMES:
        return text
    try:
        axes = [tuple(int(side) for side in part.split(":")) for part in text.split(",")]
    except ValueError:
        raise typer.BadParameter(
            f"{text!r} is not like 1, 1,0 or 0:1,0:1, nor one of {', '.join(PADDING_NAMES)}"
        ) from None
    entries = tuple(sides[0] if len(sides) == 1 else sides for sides in axes)
    return entries[0] if len(entries) == 1 and isinstance(entries[0], int) else entries


def number(text: str) -> Number:
    for parse in (int, float):  # int first: a float would round large 64-bit values.
        try:
            return parse(text)
        except ValueError:
            continue
    raise typer.BadParameter(f"{text!r} is not a number")


def floats(text: str) -> list[float]:
    return [float(number(part)) for part in text.split(",")]


def factors(text: str) -> Factors:
    pairs = [part.rpartition("=") for part in text.split(",")]
    names = [name.strip() for name, _, _ in pairs]
    is_mixed = any(names) and (not all(names) or len(set(names)) < len(names))
    if is_mixed or not all(value.strip().isdecimal() and int(value) for _, _, value in pairs):
        raise typer.BadParameter(f"{text!r} is not like 2, or z=1,y=2,x=2")
    numbers = tuple(int(value) for _, _, value in pairs)
    if any(names):
        return dict(zip(names, numbers, strict=True))
    return numbers[0] if len(numbers) == 1 else numbers


def nodata(text: str) -> Number | str | None:
    return text if text == OWN else None if text.lower() == "none" else number(text)


class Method(StrEnum):
    MEAN = "mean"
    MAX = "max"
    MIN = "min"
    MEDIAN = "median"
    MODE = "mode"

    @property
    def reducer(self) -> str:
        return REDUCERS[self]


INPUTS = "A TIFF, a picture, a folder of numbered slices, NIfTI, HDF5 (x.h5/dataset), Zarr or .npy."
OUTPUTS = "A .tif, .ome.tif, .ome.zarr, .zarr, .nii, .nii.gz or .npy file, or a picture."
Source = Annotated[Path, typer.Argument(metavar="IN", help=INPUTS)]
Output = Annotated[Path, typer.Option("--output", "-o", metavar="OUT", help=OUTPUTS)]
Layout = Annotated[
    str | None, typer.Option(help="The axes, such as ZYX, TCYX or HWC. Default: the file's own.")
]
MethodOption = Annotated[
    Method | None, typer.Option(help="Default: mode for labels and palettes, and otherwise mean.")
]
# Typer takes no unions, so the options with their own parsers are typed as objects.
Nodata = Annotated[
    object,
    typer.Option(
        help="Leave out elements of this value: a number, nan or none. Default: the file's own.",
        metavar="V",
        parser=nodata,
        show_default=False,
    ),
]
FACTORS = typer.Option(
    help="One for every spatial axis, or by name, as in z=1,y=2,x=2.", metavar="N", parser=factors
)
