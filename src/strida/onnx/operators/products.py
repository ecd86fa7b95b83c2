"""Matrix products and contractions."""

import math
import re
from collections.abc import Sequence
from typing import Any

import strida as sd
from strida.core import dtypes, shapes
from strida.core.errors import ShapeError
from strida.functions.types import cast
from strida.onnx.operators.table import operator
from strida.tensor.tensor import Tensor

# In an einsum, a name for each axis. The axes of an ellipsis are numbered from the right.
Labels = list[str]


@operator("MatMul")
def matmul(a: Tensor, b: Tensor) -> Tensor:
    return cast(a @ b, a.dtype)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Any = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    dtype = a.dtype
    a, b = (cast(x, dtypes.accumulator(dtype)) for x in (a, b))
    y = (a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB and b.ndim > 1 else b)
    y = y if alpha == 1 else y * alpha
    if c is not None and beta:
        y = y + (c if beta == 1 else c * beta)
    return cast(y, dtype)


@operator("Det")
def determinant(x: Tensor) -> Tensor:
    return cast(sd.linalg.det(x), x.dtype)


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    """The operands are contracted from left to right, each pair by one matmul."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(text, x.ndim) for text, x in zip(left.split(","), operands, strict=True)]
    every = [label for term in terms for label in term]
    spread = len({label for label in every if label.isdigit()})
    right = right if arrow else "..." + "".join(sorted(c for c in left if every.count(c) == 1))
    wanted = _labels(right, len(right.replace("...", "")) + spread * ("..." in right))
    y, labels = _without_repeats(operands[0], terms[0])
    for n in range(1, len(operands)):
        needed = {*wanted, *(label for term in terms[n + 1 :] for label in term)}
        y, labels = _contracted(y, labels, *_without_repeats(operands[n], terms[n]), needed)
    return cast(_arranged(*_summed(y, labels, set(wanted)), wanted), operands[0].dtype)


def _labels(term: str, ndim: int) -> Labels:
    before, dots, after = term.partition("...")
    count = ndim - len(before) - len(after)
    if count < 0 or (count and not dots) or not re.fullmatch("[a-zA-Z]*", before + after):
        raise ShapeError(f"the term {term!r} does not describe {ndim} axes")
    return [*before, *map(str, reversed(range(count))), *after]


def _arranged(x: Tensor, labels: Labels, order: Sequence[str]) -> Tensor:
    return sd.permute_dims(x, tuple(map(labels.index, order)))


def _without_repeats(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = tuple(axis for axis, label in enumerate(labels) if label == repeated[0])[:2]
        x = sd.linalg.diagonal(sd.moveaxis(x, pair, (-2, -1)))
        labels = [*(label for axis, label in enumerate(labels) if axis not in pair), repeated[0]]
    return x, labels


def _summed(x: Tensor, labels: Labels, kept: set[str]) -> tuple[Tensor, Labels]:
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return x.sum(axes) if axes else x, [label for label in labels if label in kept]


def _contracted(
    a: Tensor, first: Labels, b: Tensor, second: Labels, needed: set[str]
) -> tuple[Tensor, Labels]:
    a, first = _summed(a, first, needed | set(second))
    b, second = _summed(b, second, needed | set(first))
    batch = [label for label in first if label in second and label in needed]
    shared = [label for label in first if label in second and label not in needed]
    rows = [label for label in first if label not in second]
    columns = [label for label in second if label not in first]
    sizes = dict(zip(first, a.shape, strict=True))
    for label, size in zip(second, b.shape, strict=True):
        (sizes[label],) = shapes.broadcast((size,), (sizes.get(label, 1),))

    def as_matrices(x: Tensor, labels: Labels, *groups: Labels) -> Tensor:
        order = [label for group in groups for label in group]
        x = sd.broadcast_to(_arranged(x, labels, order), tuple(sizes[label] for label in order))
        return x.reshape(tuple(math.prod(sizes[label] for label in group) for group in groups))

    y = as_matrices(a, first, batch, rows, shared) @ as_matrices(b, second, batch, shared, columns)
    labels = batch + rows + columns
    return y.reshape(tuple(sizes[label] for label in labels)), labels
