"""Einsum, as a chain of matmuls."""

import math
import re
from collections.abc import Sequence

import strida as sd
from strida.core import shapes
from strida.core.errors import ShapeError
from strida.functions.types import cast
from strida.onnx.operators.table import operator
from strida.tensor.tensor import Tensor

# In an einsum, a name for each axis. The axes of an ellipsis are numbered from the right.
Labels = list[str]


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    """The operands are contracted from left to right, each pair by one matmul."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(text, x.ndim) for text, x in zip(left.split(","), operands, strict=True)]
    every = [label for term in terms for label in term]
    ellipsis_rank = len({label for label in every if label.isdigit()})
    right = right if arrow else "..." + "".join(sorted(c for c in left if every.count(c) == 1))
    wanted = _labels(right, len(right.replace("...", "")) + ellipsis_rank * ("..." in right))
    y, labels = _take_diagonals(operands[0], terms[0])
    for n in range(1, len(operands)):
        needed = {*wanted, *(label for term in terms[n + 1 :] for label in term)}
        y, labels = _contract_pair(y, labels, *_take_diagonals(operands[n], terms[n]), needed)
    return cast(_permute_to(*_sum_others(y, labels, set(wanted)), wanted), operands[0].dtype)


def _labels(term: str, ndim: int) -> Labels:
    before, dots, after = term.partition("...")
    count = ndim - len(before) - len(after)
    if count < 0 or (count and not dots) or not re.fullmatch("[a-zA-Z]*", before + after):
        raise ShapeError(f"the term {term!r} does not describe {ndim} axes")
    return [*before, *map(str, reversed(range(count))), *after]


def _permute_to(x: Tensor, labels: Labels, order: Sequence[str]) -> Tensor:
    return sd.permute_dims(x, tuple(map(labels.index, order)))


def _take_diagonals(x: Tensor, labels: Labels) -> tuple[Tensor, Labels]:
    while repeated := [label for label in labels if labels.count(label) > 1]:
        pair = tuple(axis for axis, label in enumerate(labels) if label == repeated[0])[:2]
        x = sd.linalg.diagonal(sd.moveaxis(x, pair, (-2, -1)))
        labels = [*(label for axis, label in enumerate(labels) if axis not in pair), repeated[0]]
    return x, labels


def _sum_others(x: Tensor, labels: Labels, kept: set[str]) -> tuple[Tensor, Labels]:
    axes = tuple(axis for axis, label in enumerate(labels) if label not in kept)
    return x.sum(axes) if axes else x, [label for label in labels if label in kept]


def _contract_pair(
    a: Tensor, first: Labels, b: Tensor, second: Labels, needed: set[str]
) -> tuple[Tensor, Labels]:
    a, first = _sum_others(a, first, needed | set(second))
    b, second = _sum_others(b, second, needed | set(first))
    batch = [label for label in first if label in second and label in needed]
    shared = [label for label in first if label in second and label not in needed]
    rows = [label for label in first if label not in second]
    columns = [label for label in second if label not in first]
    sizes = dict(zip(first, a.shape, strict=True))
    for label, size in zip(second, b.shape, strict=True):
        (sizes[label],) = shapes.broadcast((size,), (sizes.get(label, 1),))

    def as_matrices(x: Tensor, labels: Labels, *groups: Labels) -> Tensor:
        order = [label for group in groups for label in group]
        x = sd.broadcast_to(_permute_to(x, labels, order), tuple(sizes[label] for label in order))
        return x.reshape(tuple(math.prod(sizes[label] for label in group) for group in groups))

    y = as_matrices(a, first, batch, rows, shared) @ as_matrices(b, second, batch, shared, columns)
    labels = batch + rows + columns
    return y.reshape(tuple(sizes[label] for label in labels)), labels
