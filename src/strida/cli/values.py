"""Option values as they are typed, such as `3,2` and `0:1`. The library checks their meaning."""

from typing import Annotated

import typer

from strida.core.dtypes import Number
from strida.core.pool_config import PADDING_NAMES, Padding, Sizes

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


def factors(text: str) -> dict[str, int]:
    pairs = [part.partition("=") for part in text.split(",")]
    if not all(name and value.strip().isdecimal() and int(value) for name, _, value in pairs):
        raise typer.BadParameter(f"{text!r} is not like z=1,y=2,x=2")
    return {name.strip(): int(value) for name, _, value in pairs}
