"""The factors of downsampling, as they are given: one for all of space, by name, or in order."""

from collections.abc import Mapping
from typing import TypeAlias

from strida.core.errors import ArgumentError
from strida.core.spec import Shape
from strida.volumes.description import SPACE, UNKNOWN, Description

Factors: TypeAlias = int | Mapping[str, int] | tuple[int, ...]
DEFAULT_FACTOR = 2


def by_axis(factors: Factors, description: Description) -> Shape:
    axes = description.axes
    if isinstance(factors, int):
        return tuple(factors if axis.role in SPACE else 1 for axis in axes)
    if isinstance(factors, tuple):
        if len(factors) not in (len(axes), len(description.spatial)):
            raise ArgumentError(
                f"--factors has {len(factors)} numbers, "
                f"but the image's axes are {_names(description)}"
            )
        places = range(len(axes)) if len(factors) == len(axes) else description.spatial
        given = dict(zip(places, factors, strict=True))
        return tuple(given.get(n, 1) for n in range(len(axes)))
    numbers = {axis.role.lower(): n for n, axis in enumerate(axes) if axis.role != UNKNOWN}
    numbers |= {axis.label.lower(): n for n, axis in enumerate(axes)}
    # A factor of 1 changes nothing, so one command can serve volumes and single planes.
    unknown = [
        x
        for x, factor in factors.items()
        if x.lower() not in numbers and (factor > 1 or x.upper() not in SPACE)
    ]
    if unknown:
        raise ArgumentError(
            f"--factors names {unknown}, but the image's axes are {_names(description)}"
        )
    given = {numbers[x.lower()]: factor for x, factor in factors.items() if x.lower() in numbers}
    return tuple(given.get(n, 1) for n in range(len(axes)))


def _names(description: Description) -> list[str]:
    return [axis.label for axis in description.axes]
