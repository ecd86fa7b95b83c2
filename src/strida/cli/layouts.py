"""The layout of a file, where the command line gives none or names a picture's."""

from strida.cli import pictures
from strida.cli.files import Picture
from strida.core.errors import ShapeError
from strida.core.spec import Shape
from strida.volumes.stores import UNKNOWN_AXIS, Store

DEFAULTS = {3: "NCL", 4: "NCHW", 5: "NCDHW"}
CHANNELS_LAST = {3: "HWC", 4: "NHWC", 5: "NDHWC"}


def chosen(source: Store, given: str | None, window: object) -> str | None:
    axes = source.axes
    # Either name suits any picture, so that one command serves grey and colour files alike.
    if axes in pictures.LAYOUTS and given in pictures.LAYOUTS:
        return axes
    if given is not None:
        if isinstance(source, Picture):
            raise ShapeError(f"a picture's layout is HW or HWC, not {given!r}")
        return given
    if axes is None or (UNKNOWN_AXIS in axes and not axes.endswith("C")):
        _refuse_colours(source.shape, axes or DEFAULTS.get(len(source.shape)))
    if axes is None:
        return DEFAULTS.get(len(source.shape))
    return _of_stack(source.shape, axes, window) if UNKNOWN_AXIS in axes else axes


def _refuse_colours(shape: Shape, otherwise: str | None) -> None:
    """Pooling the last axis would blend the colours of a saved photo."""
    if len(shape) in CHANNELS_LAST and shape[-1] in (3, 4) and min(shape[-3:-1]) > 4:
        other = str(otherwise).replace(UNKNOWN_AXIS, "D")
        raise ShapeError(
            f"the last axis of shape {shape} could be colours; "
            f"give --layout {CHANNELS_LAST[len(shape)]} if so, or --layout {other} to pool it"
        )


def _of_stack(shape: Shape, axes: str, window: object) -> str:
    """The window's number of entries says whether the planes are pooled together."""
    if axes.count(UNKNOWN_AXIS) > 1:
        raise ShapeError(f"the file does not name the axes of its shape {shape}; give --layout")
    volume, separate = (axes.replace(UNKNOWN_AXIS, letter) for letter in "DN")
    if isinstance(window, tuple):
        return volume if len(window) == 3 else separate
    raise ShapeError(
        f"the planes of shape {shape} could be a volume or separate pictures; "
        f"give --layout {volume} or --layout {separate}"
    )
