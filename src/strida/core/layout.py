"""Layout strings, which say which axes are pooled."""

from strida.core.errors import ShapeError
from strida.core.spec import Shape

POOLED_LETTERS = "DHWL"
LETTERS = "NC" + POOLED_LETTERS
MOST_POOLED_AXES = 3


def check_layout(layout: object) -> None:
    if not isinstance(layout, str) or not set(layout) <= set(LETTERS):
        raise ShapeError(f"layout {layout!r} must be a string of the letters {', '.join(LETTERS)}")
    if len(set(layout)) != len(layout):
        raise ShapeError(f"layout {layout!r} repeats a letter")
    if not 1 <= len(set(layout) & set(POOLED_LETTERS)) <= MOST_POOLED_AXES:
        raise ShapeError(f"layout {layout!r} must have one to three of the letters D, H, W and L")


def pooled_axes(shape: Shape, layout: str | None) -> tuple[int, ...]:
    if layout is None:
        if not 1 <= len(shape) - 2 <= MOST_POOLED_AXES:
            raise ShapeError(
                f"shape {shape} is not N, C and one to three pooled axes; "
                "name its axes with a layout, such as 'HW' or 'L'"
            )
        return tuple(range(2, len(shape)))
    check_layout(layout)
    if len(layout) != len(shape):
        raise ShapeError(
            f"layout {layout!r} names {len(layout)} axes, but shape {shape} has {len(shape)}"
        )
    return tuple(axis for axis, letter in enumerate(layout) if letter in POOLED_LETTERS)
