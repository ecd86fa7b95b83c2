"""What a file says about its array: the meaning of its axes and of its values.

Every reader fills in a `Description`, the window geometry transforms it, and every writer stores
as much of it as its format can hold.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Protocol, Self

from strida.core.dtypes import Array, Number
from strida.core.window import Windows

# The roles of axes. Samples are the colours or bands of one pixel, while each channel is a plane.
SPACE, TIME, CHANNELS, SAMPLES, POSITIONS, OTHER, UNKNOWN = "ZYX", "T", "C", "S", "P", "N", "?"
ROLES_BY_NAME = {
    "x": "X", "l": "X", "lon": "X", "longitude": "X", "y": "Y", "lat": "Y", "latitude": "Y",
    "z": "Z", "t": TIME, "time": TIME, "c": CHANNELS, "ch": CHANNELS, "channel": CHANNELS,
    "band": CHANNELS, "p": POSITIONS, "pos": POSITIONS, "position": POSITIONS,
}  # fmt: skip
LETTERS = {
    "Z": "D", "Y": "H", "X": "W", TIME: "N", POSITIONS: "N", OTHER: "N", CHANNELS: "C",
    SAMPLES: "C", UNKNOWN: UNKNOWN,
}  # fmt: skip


class Step(NamedTuple):
    """Along one axis, the centre of result i lies at index `first + i * stride` of the input."""

    stride: float = 1
    first: float = 0

    @classmethod
    def of(cls, windows: Windows) -> "Step":
        """A window that is cut short counts as whole, so that the results stay evenly spaced."""
        if windows.adaptive:
            return cls.tiling(windows.size / windows.outputs)
        return cls(windows.stride, (windows.extent - 1) / 2 - windows.before)

    @classmethod
    def tiling(cls, factor: float) -> "Step":
        return cls(factor, (factor - 1) / 2)

    @property
    def edge(self) -> float:
        """How far the first result's outer edge lies from that of the first input element."""
        return self.first - (self.stride - 1) / 2


class Axis(NamedTuple):
    role: str
    name: str = ""  # If the file has one for it.
    spacing: float = 1.0  # It is positive. A direction in the world belongs to the `Placement`.
    origin: float = 0.0  # The coordinate of the first element's centre.
    unit: str | None = None  # A name of `units.py`, or the file's own word for another.
    is_calibrated: bool = False  # Otherwise it is measured in the input's elements.

    @classmethod
    def named(cls, name: object) -> "Axis":
        text = "" if name is None else str(name)
        return cls(ROLES_BY_NAME.get(text.lower(), UNKNOWN), text)

    @property
    def label(self) -> str:
        return self.name or {SAMPLES: "c", OTHER: "t"}.get(self.role, self.role.lower())

    def calibrated(self, spacing: float | None, unit: str | None, origin: float = 0.0) -> "Axis":
        """Files say that they do not know a spacing by leaving it out, or with a zero or a NaN."""
        if spacing is None or not 0 < abs(spacing) < float("inf"):
            return self
        return self._replace(
            spacing=abs(float(spacing)), origin=float(origin), unit=unit, is_calibrated=True
        )

    def resampled(self, step: Step) -> "Axis":
        return self._replace(
            spacing=self.spacing * step.stride, origin=self.origin + self.spacing * step.first
        )


class Model(StrEnum):
    GREY = "grey"
    RGB = "RGB"
    CMYK = "CMYK"
    PALETTE = "palette"
    OTHER = "other"  # Such as a camera's raw values, which a picture cannot show.


class Colour(NamedTuple):
    """What the samples of a pixel mean. Any that it does not account for are plain bands."""

    model: Model
    alpha: int | None = None  # Which sample it is.
    is_premultiplied: bool = False
    # A row of RGB or RGBA for each value. In a grey image it is only a table for display.
    palette: Array | None = None

    @property
    def samples(self) -> int:
        """How many hold the colour itself."""
        return {Model.RGB: 3, Model.CMYK: 4}.get(self.model, 1)


class Channel(NamedTuple):
    name: str = ""
    colour: tuple[int, ...] | None = None  # The RGB in which viewers show it.


class Scaling(NamedTuple):
    """A stored value v stands for `v * factor + offset`."""

    factor: float = 1.0
    offset: float = 0.0


class Stage(NamedTuple):
    """One position of a microscope's stage."""

    name: str
    offsets: Mapping[str, float]  # From the origins of the axes, by their roles.


class Placement(Protocol):
    """Where the array lies in a world that has its own axes: a map, or a scanner."""

    def resampled(self, steps: Mapping[str, Step]) -> Self:
        """The steps are given by the roles of their axes."""
        ...


class Fact(StrEnum):
    """The parts of a description that a format may have no room for, as messages name them."""

    SPACING = "the pixel size"
    ORIGIN = "the origin"
    INTERVAL = "the time step"
    PLACEMENT = "the coordinate system"
    NODATA = "the missing value"
    CHANNEL_NAMES = "the channel names"
    PALETTE = "the palette"
    PROFILE = "the colour profile"
    SCALING = "the scale and offset of the values"
    ATTRIBUTES = "the attributes"
    GRID_ATTRIBUTES = "the attributes that describe the input's grid"
    STAGES = "the stage positions"
    LABELS = "the label images"


@dataclass(frozen=True, eq=False)
class Description:
    axes: tuple[Axis, ...]
    colour: Colour | None = None  # None if the file is a bare array.
    profile: bytes | None = None  # ICC.
    nodata: Number | None = None
    holds_labels: bool = False
    channels: tuple[Channel, ...] = ()
    scalings: tuple[Scaling, ...] = ()  # One for all channels, or one for each.
    stages: tuple[Stage, ...] = ()
    placement: Placement | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)  # Of a Zarr or HDF5 array.
    # What only the same format can take up again, by that format's name.
    private: Mapping[str, Any] = field(default_factory=dict)
    dropped: frozenset[Fact] = frozenset()  # What the file had, and this array cannot have.

    @classmethod
    def of_roles(cls, roles: str, **facts: Any) -> "Description":
        return cls(tuple(map(Axis, roles)), **facts)

    @property
    def roles(self) -> str:
        return "".join(axis.role for axis in self.axes)

    @property
    def spatial(self) -> list[int]:
        return [n for n, axis in enumerate(self.axes) if axis.role in SPACE]

    @property
    def channel_axis(self) -> int | None:
        """The one that `channels` and `scalings` run along."""
        return next((self.roles.index(x) for x in (CHANNELS, SAMPLES) if x in self.roles), None)

    @property
    def sample_axis(self) -> int | None:
        """The one that `colour` runs along."""
        return next((self.roles.index(x) for x in (SAMPLES, CHANNELS) if x in self.roles), None)

    @property
    def model(self) -> Model | None:
        return self.colour.model if self.colour else None

    @property
    def layout(self) -> str:
        """As pooling spells it. Where N or C stands twice, the first is not for the kernels."""
        letters = LETTERS | (
            {"X": "L"} if self.roles.count("Y") + self.roles.count("Z") == 0 else {}
        )
        if SAMPLES in self.roles:
            letters |= {CHANNELS: "N"}
        return "".join(letters[role] for role in self.roles)

    def with_others_as_time(self) -> "Description":
        """For a format whose axes have fixed roles. Separate pictures are then frames."""
        if TIME in self.roles or self.roles.count(OTHER) != 1:
            return self
        axes = (x._replace(role=TIME, name="") if x.role == OTHER else x for x in self.axes)
        return replace(self, axes=tuple(axes))

    def stages_for(self, count: int) -> list[Stage | None]:
        return [*self.stages] if len(self.stages) == count else [None] * count

    def axis(self, role: str) -> Axis:
        """An uncalibrated one if the array has none of this role."""
        return next((axis for axis in self.axes if axis.role == role), Axis(role))

    def but(self, **changes: Any) -> "Description":
        return replace(self, **changes)

    def without(self, fact: Fact, **changes: Any) -> "Description":
        """For changes that give up a fact, which is then reported."""
        return replace(self, dropped=self.dropped | ({fact} & self.facts), **changes)

    def without_channels(self) -> "Description":
        """Without what is true of each channel alone, for an array that has other ones."""
        plain = self.without(Fact.CHANNEL_NAMES, channels=())
        if len(set(self.scalings)) > 1:
            return plain.without(Fact.SCALING, scalings=())
        return plain.but(scalings=self.scalings[:1])

    def permuted(self, order: Sequence[int]) -> "Description":
        return replace(self, axes=tuple(self.axes[n] for n in order))

    def order_by(self, ranked: Sequence[Collection[str]]) -> list[int]:
        """The axes sorted by their roles. Those that are not listed come first."""
        ranks = {role: rank for rank, roles in enumerate(ranked) for role in roles}
        return sorted(range(len(self.axes)), key=lambda n: ranks.get(self.axes[n].role, -1))

    @property
    def facts(self) -> set[Fact]:
        calibrated = [axis for axis in self.axes if axis.is_calibrated]
        present = {
            Fact.SPACING: any(axis.role != TIME for axis in calibrated),
            Fact.ORIGIN: any(axis.origin for axis in calibrated) and self.placement is None,
            Fact.INTERVAL: any(axis.role == TIME for axis in calibrated),
            Fact.PLACEMENT: self.placement is not None,
            Fact.NODATA: self.nodata is not None,
            Fact.CHANNEL_NAMES: any(channel.name for channel in self.channels),
            Fact.PALETTE: self.colour is not None and self.colour.palette is not None,
            Fact.PROFILE: self.profile is not None,
            Fact.SCALING: any(each != Scaling() for each in self.scalings),
            Fact.ATTRIBUTES: bool(self.attributes),
            Fact.STAGES: any(any(stage.offsets.values()) for stage in self.stages),
        }
        return {fact for fact, is_there in present.items() if is_there}
