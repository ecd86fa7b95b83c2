"""Packs part of a variable operand into scratch memory, as a register tile reads it."""

from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.values import Expr, constant

# Which axis of an operand is dense: the one that vectors run along, the shared one, or neither.
ALONG, DEEP, NEITHER = "along", "deep", "neither"


def dense_axis(along: int, deep: int) -> str:
    return ALONG if along == 1 else DEEP if deep == 1 else NEITHER


class Strip(NamedTuple):
    """An operand from some column on, as deep as a slice of the shared axis."""

    corner: Pointer
    dense_axis: str
    along: Expr
    deep: Expr
    width: Expr  # The columns that are left.
    depth: Expr


def pack_panel(target: Target, strip: Strip, panel: Pointer, width: int) -> None:
    lanes = target.vector_bits // panel.element.bits
    with when((strip.width >= width) & (strip.dense_axis == ALONG)):
        with loop(0, strip.depth) as k:
            for n in range(0, width, lanes):
                vector = (strip.corner + k * strip.deep + n).load(lanes)
                (panel + k * width + n).store(vector.to(panel.element))
    with otherwise(), loop(0, width, lanes) as lane:
        part = strip._replace(corner=strip.corner + lane * strip.along, width=strip.width - lane)
        pack_strip(target, part, panel + lane, constant(width))


def pack_strip(target: Target, strip: Strip, destination: Pointer, pitch: Expr) -> None:
    """One vector for each step along the shared axis. Lanes past the strip's end are zero."""
    element, done = destination.element, constant(0)
    lanes = target.vector_bits // element.bits
    if strip.dense_axis == DEEP and lanes <= 16:
        done = (strip.depth - strip.depth % lanes) * (strip.width >= lanes).to(done.type)
        with loop(0, done, lanes) as k:
            square = [(strip.corner + n * strip.along + k).load(lanes) for n in range(lanes)]
            for n, vector in enumerate(vectors.transposed([row.to(element) for row in square])):
                (destination + (k + n) * pitch).store(vector)
    step = constant(1) if strip.dense_axis == ALONG else strip.along
    with loop(done, strip.depth) as k:
        source = strip.corner + k * strip.deep
        vector = vectors.load_exactly(target, source, step, Lanes(lanes, 0, strip.width))
        (destination + k * pitch).store(vector.to(element))
