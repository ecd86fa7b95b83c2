"""The layout of a file: which of its axes are pooled, and what the others are."""

from strida.core.errors import ShapeError
from strida.core.layout import POOLED_LETTERS
from strida.core.spec import Shape
from strida.volumes import views
from strida.volumes.description import (
    CHANNELS,
    LETTERS,
    OTHER,
    SAMPLES,
    SPACE,
    UNKNOWN,
    Axis,
    Description,
)
from strida.volumes.stores import Store

DEFAULTS = {3: "NCL", 4: "NCHW", 5: "NCDHW"}
CHANNELS_LAST = {3: "HWC", 4: "NHWC", 5: "NDHWC"}
OF_PICTURES = ("HW", "HWC")
ROLES = {"D": "Z", "H": "Y", "W": "X", "L": "X", "N": OTHER} | {x: x for x in "ZYXTCP"}
RENAMING = "TZCP"
LONGEST_COLOUR = 4


def spelled(given: str) -> str:
    """In pooling's letters."""
    if not set(given.upper()) <= set(ROLES):
        raise ShapeError(f"layout {given!r} must be a string of the letters {', '.join(ROLES)}")
    return "".join(x if x in POOLED_LETTERS else LETTERS[ROLES[x]] for x in given.upper())


def for_pooling(source: Store, given: str | None, window: object) -> tuple[Store, str | None]:
    """The source with its axes named, and its layout. None is pooling's default."""
    source, given = _as_picture(source, given)
    if given is not None:
        return _named(source, given), spelled(given)
    roles = source.description.roles
    if UNKNOWN not in roles:
        return source, source.description.layout
    if source.is_bare or (set(roles) == {UNKNOWN} and len(roles) > 3):
        _refuse_colours(source.shape, DEFAULTS.get(len(roles)))
        layout = DEFAULTS.get(len(roles))
        return (source, None) if layout is None else (_named(source, layout), layout)
    layout = _with_plane(source)
    if not layout.endswith("C"):
        _refuse_colours(source.shape, layout)
    layout = _of_stack(source.shape, layout, window) if UNKNOWN in layout else layout
    return _named(source, layout), layout


def for_shrinking(source: Store, given: str | None) -> Store:
    """The source with its axes named. One unnamed axis before the planes is depth."""
    if not source.shape:
        raise ShapeError("the array is a single number, so it has no axis to shrink")
    source, given = _as_picture(source, given)
    if given is not None:
        _check_space(_named(source, given), given)
        return source
    if UNKNOWN not in source.description.roles:
        return source
    layout, shape = _with_plane(source), source.shape
    if not layout.endswith("C"):
        _refuse_colours(shape, layout)
    if layout.count(UNKNOWN) > 1 or (UNKNOWN in layout and "D" in layout):
        example = "TCZYX"[-len(shape) :]
        raise ShapeError(
            f"the file does not name the axes of its shape {shape}; give --layout, as in {example}"
        )
    if (
        source.description.colour is None
        and layout == "?HW"
        and shape[0] == 3
        and min(shape[1:]) > LONGEST_COLOUR
    ):
        raise ShapeError(
            f"the first axis of shape {shape} could be colours; give --layout CYX or --layout ZYX"
        )
    return _named(source, layout.replace(UNKNOWN, "D"))


def _check_space(source: Store, layout: str) -> None:
    """Factors go by the axes' roles, so a letter that renamed nothing would be ignored."""
    given = [n for n, letter in enumerate(layout.upper()) if ROLES[letter] in SPACE]
    if given != source.description.spatial:
        raise ShapeError(f"{_misfit(source, layout)}; choose the axes that shrink with --factors")


def _misfit(source: Store, layout: str) -> str:
    roles = source.description.roles.replace(SAMPLES, CHANNELS)
    return f"layout {layout!r} does not fit the file's axes, which are {roles}"


def _with_plane(source: Store) -> str:
    """Its layout, in which the last axes are a plane if nothing says where that is."""
    layout = source.description.layout
    if not source.description.spatial and layout.endswith(UNKNOWN * min(len(layout), 2)):
        return layout[:-2] + ("HW" if len(layout) > 1 else "L")
    return layout


def _as_picture(source: Store, given: str | None) -> tuple[Store, str | None]:
    """Either name suits any picture, so that one command serves grey and colour files alike."""
    roles = source.description.roles
    if not source.is_picture or sorted(roles) not in (["X", "Y"], ["S", "X", "Y"]):
        return source, given
    if given is None or spelled(given) in OF_PICTURES:
        return views.rearranged(source, source.description.order_by("YXS")), None
    if "png" in source.description.private:
        raise ShapeError(f"a picture's layout is HW or HWC, not {given!r}")
    return source, given


def _named(source: Store, layout: str) -> Store:
    """Where the file knows its axes, only T, Z, C and P rename one, and not the plane's.

    So NHW pools each plane of a volume alone, and leaves it a volume with its spacing.
    """
    description, letters = source.description, layout.upper()
    if len(spelled(layout)) != len(source.shape):
        raise ShapeError(
            f"layout {layout!r} names {len(layout)} axes, "
            f"but shape {source.shape} has {len(source.shape)}"
        )
    axes, is_known = list[Axis](), UNKNOWN not in description.roles
    renaming = _renaming(description.roles, letters)
    for axis, letter in zip(description.axes, letters, strict=True):
        holds_samples = axis.role == SAMPLES or (not is_known and _is_last(axes, letters))
        role = SAMPLES if letter == CHANNELS and holds_samples else ROLES[letter]
        if is_known:
            is_renamed = letter in renaming and _can_rename(axis, description)
        else:
            is_renamed = letter != OTHER or axis.role in (UNKNOWN, *SPACE)
        axes.append(_in_role(axis, role, letter) if is_renamed else axis)
    roles = [axis.role for axis in axes if axis.role != OTHER]
    if is_known and _is_out_of_order(axes, letters):
        raise ShapeError(_misfit(source, layout))
    if len(set(roles)) < len(roles) and "L" not in letters:
        also = f", or one of the file's {description.roles}" if is_known else ""
        raise ShapeError(f"layout {layout!r} repeats a letter{also}")
    keeps_colour = (SAMPLES in roles) == (SAMPLES in description.roles)
    named = description.but(axes=tuple(axes), colour=description.colour if keeps_colour else None)
    keeps_channels = named.channel_axis == description.channel_axis
    source.description = named if keeps_channels else named.without_channels()
    return source


def _renaming(roles: str, letters: str) -> set[str]:
    """A role that stays with an axis marked N is taken, so NCHW pools the planes of CZYX."""
    taken = {role for role, letter in zip(roles, letters, strict=True) if letter == OTHER}
    return set(RENAMING) - taken


def _can_rename(axis: Axis, description: Description) -> bool:
    """A map's bands stay bands, since GDAL reads only the first of several pages."""
    is_bands = axis.role == SAMPLES and description.placement is not None
    return axis.role not in "YX" and not is_bands


def _in_role(axis: Axis, role: str, letter: str) -> Axis:
    """A known axis keeps its calibration only while it stays one of space."""
    if role == axis.role:
        return axis
    if axis.role == UNKNOWN or {role, axis.role} <= set(SPACE):
        return axis._replace(role=role, name=axis.name or ("l" if letter == "L" else ""))
    return Axis(role)


def _is_out_of_order(axes: list[Axis], letters: str) -> bool:
    """Whether time or channels would be pooled in place of a side of the plane."""
    pairs = [(axis.role, ROLES[letter]) for axis, letter in zip(axes, letters, strict=True)]
    skips_side = any(own in "YX" and given in "TCP" for own, given in pairs)
    return skips_side and any(own not in SPACE and given in SPACE for own, given in pairs)


def _is_last(before: list[Axis], letters: str) -> bool:
    """Whether the next axis is the last, and follows a plane."""
    return len(before) == len(letters) - 1 and [axis.role for axis in before[-2:]] == ["Y", "X"]


def _refuse_colours(shape: Shape, otherwise: str | None) -> None:
    """Pooling the last axis would blend the colours of a saved photo."""
    if len(shape) in CHANNELS_LAST and shape[-1] in (3, 4) and min(shape[-3:-1]) > LONGEST_COLOUR:
        other = str(otherwise).replace(UNKNOWN, "D")
        raise ShapeError(
            f"the last axis of shape {shape} could be colours; "
            f"give --layout {CHANNELS_LAST[len(shape)]} if so, or --layout {other} to pool it"
        )


def _of_stack(shape: Shape, axes: str, window: object) -> str:
    """The window's number of entries says whether the planes are pooled together."""
    if axes.count(UNKNOWN) > 1:
        raise ShapeError(f"the file does not name the axes of its shape {shape}; give --layout")
    volume, separate = (axes.replace(UNKNOWN, letter) for letter in "DN")
    if "D" in axes:
        return separate
    if isinstance(window, tuple):
        return volume if len(window) == 3 else separate
    raise ShapeError(
        f"the planes of shape {shape} could be a volume or separate pictures; "
        f"give --layout {volume} or --layout {separate}"
    )


def ordered_like(image: Store, other: Store) -> Store:
    """With its axes in the image's order, if it names the same ones. Formats differ in that."""
    wanted, own = (
        x.description.with_others_as_time().roles.replace(SAMPLES, CHANNELS) for x in (image, other)
    )
    if UNKNOWN in own or sorted(own) != sorted(wanted) or len(set(own)) < len(own):
        return other
    return views.rearranged(other, [own.index(role) for role in wanted])


def for_kernels(layout: str) -> tuple[str, list[int]]:
    """A layout has room for two axes that are not pooled. Returns it, and the others."""
    others = [n for n, letter in enumerate(layout) if letter not in POOLED_LETTERS]
    if len({layout[n] for n in others}) == len(others):
        return layout, []
    letters = dict(zip(others[-2:], "NC", strict=True))
    kept = (letters.get(n, letter) for n, letter in enumerate(layout) if n not in others[:-2])
    return "".join(kept), others[:-2]
