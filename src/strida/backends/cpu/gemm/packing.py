"""Packs a part of a GEMM operand, of any strides, into panels in scratch memory."""

from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.kernel.lang.control import loop, otherwise, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.values import Expr, constant

# Which axis of an operand is dense: the one that vectors run along, K, or neither.
ALONG, DEEP, NEITHER = "along", "deep", "neither"


def dense_axis(along: int, deep: int) -> str:
    return ALONG if along == 1 else DEEP if deep == 1 else NEITHER


class Submatrix(NamedTuple):
    """A slice of an operand along K, from some column on. `along` and `deep` are its strides."""

    corner: Pointer
    dense_axis: str
    along: Expr
    deep: Expr
    width: Expr  # The columns that are left.
    depth: Expr


def pack_panel(target: Target, source: Submatrix, panel: Pointer, width: int) -> None:
    """Writes `width` columns for each step along K, with zeros past the last column."""
    lanes = target.vector_bits // panel.element_type.bits
    with when((source.width >= width) & (source.dense_axis == ALONG)):
        with loop(0, source.depth) as k:
            for n in range(0, width, lanes):
                vector = (source.corner + k * source.deep + n).load(lanes)
                (panel + k * width + n).store(vector.to(panel.element_type))
    with otherwise(), loop(0, width, lanes) as lane:
        part = source._replace(
            corner=source.corner + lane * source.along, width=source.width - lane
        )
        pack_vectors(target, part, panel + lane, constant(width))


def pack_vectors(target: Target, source: Submatrix, destination: Pointer, pitch: Expr) -> None:
    """One vector for each step along K. Lanes past the source's end are zero."""
    element_type, done = destination.element_type, constant(0)
    lanes = target.vector_bits // element_type.bits
    if source.dense_axis == DEEP and lanes <= 16:
        done = (source.depth - source.depth % lanes) * (source.width >= lanes).to(done.type)
        with loop(0, done, lanes) as k:
            square = [(source.corner + n * source.along + k).load(lanes) for n in range(lanes)]
            for n, vector in enumerate(
                vectors.transposed([row.to(element_type) for row in square])
            ):
                (destination + (k + n) * pitch).store(vector)
    step = constant(1) if source.dense_axis == ALONG else source.along
    with loop(done, source.depth) as k:
        start = source.corner + k * source.deep
        vector = vectors.load_exactly(target, start, step, Lanes(lanes, 0, source.width))
        (destination + k * pitch).store(vector.to(element_type))
