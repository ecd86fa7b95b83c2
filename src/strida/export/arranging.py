"""Views, joins and indexing, in ONNX."""

import math
from collections.abc import Sequence

import numpy as np

from strida import ops
from strida.compiler.ir import Node, Value
from strida.compiler.lowering.layout import VIEWS
from strida.core import dtypes, shapes
from strida.core.dims import choose, less
from strida.core.dtypes import DTypeLike
from strida.core.spec import Shape, Spec, Strided
from strida.export.writer import ExportRule, Writer
from strida.ops.attributes import (
    AlongAxes,
    AlongAxis,
    Attributes,
    BasicIndex,
    ExtentValue,
    GatherKey,
    IndexedAxes,
    IntoSlices,
    IntoView,
    Permutation,
    ScatterKey,
)
from strida.ops.indexing import place_of_indices
from strida.ops.views import permutation

BEFORE_THE_FIRST = -(2**63)


def _sliced(w: Writer, x: str, shape: Shape, key: Sequence[int | slice | None]) -> str:
    """An integer leaves its axis at extent 1, and None adds none."""
    entries = [entry for entry in key if entry is not None]
    parts = [_bounds(size, entry) for size, entry in zip(shape, entries, strict=False)]
    if not parts:
        return x
    starts, ends, steps = zip(*parts, strict=True)
    return w.add("Slice", x, *map(w.constant, (starts, ends, range(len(parts)), steps)))


def _bounds(size: int, entry: int | slice) -> tuple[int, int, int]:
    """ONNX's start, end and step."""
    if not isinstance(entry, slice):
        position = entry + size if entry < 0 else entry
        return position, position + 1, 1
    first, count, step = shapes.sliced(size, entry)
    end = first + count * step
    # A negative position would count from the end.
    end = choose(less(end, 0), BEFORE_THE_FIRST, end) if step < 0 else end
    return choose(less(0, count), first, 0), choose(less(0, count), end, 0), step


def _index(w: Writer, node: Node, x: str) -> str:
    key = node.attributes_as(BasicIndex).key
    return w.reshape(_sliced(w, x, node.inputs[0].shape, key), node.outputs[0].shape)


def _range(w: Writer, count: int, dtype: DTypeLike = np.int64) -> str:
    return w.add("Range", *(w.constant(n, dtype) for n in (0, count, 1)))


def _places(w: Writer, shape: Shape, view: str, attributes: Attributes) -> tuple[str, Shape]:
    """Where each element of a view lies in the flattened whole, and the view's shape."""
    whole = Spec(shape, dtypes.INT64)
    (part,) = ops.get(view).infer([whole], attributes)
    offset, strides = VIEWS[view](
        Strided.dense(whole, tuple(range(whole.ndim))), part.shape, attributes
    )
    assert strides is not None
    places = w.constant(offset)
    for axis, (size, stride) in enumerate(zip(part.shape, strides, strict=True)):
        steps = w.add("Mul", _range(w, size), w.constant(stride))
        places = w.add("Add", places, w.reshape(steps, (size, *[1] * (part.ndim - axis - 1))))
    return places, part.shape


def _flip(w: Writer, node: Node, x: str) -> str:
    shape, axis = node.inputs[0].shape, node.attributes_as(AlongAxes).axis
    axes = shapes.as_axes(axis, len(shape))
    key = [slice(None, None, -1 if n in axes else 1) for n in range(len(shape))]
    return _sliced(w, x, shape, key)


def _diagonal(w: Writer, node: Node, x: str) -> str:
    places, _ = _places(w, node.inputs[0].shape, node.op, node.attributes)
    return w.add("Gather", w.reshape(x, (-1,)), places)


def _zeros(w: Writer, spec: Spec) -> str:
    return w.expand(w.constant(0, spec.dtype), spec.shape)


def _added_at(w: Writer, result: Value, parts: Sequence[tuple[str, str, Attributes]]) -> str:
    """Each part comes with the view that it is added to."""
    total = _zeros(w, Spec((result.spec.size,), result.dtype))
    for part, view, attributes in parts:
        places, shape = _places(w, result.shape, view, attributes)
        places, values = (
            w.reshape(x, (math.prod(shape),)) for x in (places, w.expand(part, shape))
        )
        total = w.add("ScatterElements", total, places, values, reduction="add")
    return w.reshape(total, result.shape)


def _embed(w: Writer, node: Node, x: str) -> str:
    into = node.attributes_as(IntoView)
    return _added_at(w, node.outputs[0], [(x, into.view, into.view_attributes)])


def _add_slices(w: Writer, node: Node, *parts: str) -> str:
    pairs = zip(parts, node.attributes_as(IntoSlices).keys, strict=True)
    return _added_at(w, node.outputs[0], [(x, "index", BasicIndex(key)) for x, key in pairs])


class _Indexing:
    """ONNX indexes the leading axes, with the indices stacked along a last one."""

    def __init__(
        self, w: Writer, node: Node, key: IndexedAxes, indices: Sequence[str], ndim: int
    ) -> None:
        self.shape = common = shapes.broadcast(*(x.shape for x in node.inputs[-len(indices) :]))
        indexed = [axis for axis, is_indexed in enumerate(key) if is_indexed]
        self.order = (*indexed, *shapes.other_axes(indexed, ndim))
        count, place, own = len(common) + ndim - len(indexed), place_of_indices(key), len(common)
        self.result_order = (*range(own, own + place), *range(own), *range(own + place, count))
        columns = [
            w.reshape(w.expand(w.cast(x, dtypes.INT64), common), (*common, 1)) for x in indices
        ]
        self.indices = w.add("Concat", *columns, axis=-1)


def _gather(w: Writer, node: Node, x: str, *indices: str) -> str:
    key = node.attributes_as(GatherKey).key
    if len(indices) == 1:
        return w.add("Gather", x, w.cast(indices[0], dtypes.INT64), axis=key.index(True))
    how = _Indexing(w, node, key, indices, len(node.inputs[0].shape))
    return w.permute(w.add("GatherND", w.permute(x, how.order), how.indices), how.result_order)


def _scatter_add(w: Writer, node: Node, values: str, *indices: str) -> str:
    result, key = node.outputs[0].spec, node.attributes_as(ScatterKey).key
    how = _Indexing(w, node, key, indices, result.ndim)
    (whole,) = ops.get("gather").infer([result, *(x.spec for x in node.inputs[1:])], GatherKey(key))
    updates = w.permute(w.expand(values, whole.shape), shapes.inverse_order(how.result_order))
    zeros = w.permute(_zeros(w, result), how.order)
    total = w.add("ScatterND", zeros, how.indices, updates, reduction="add")
    return w.permute(total, shapes.inverse_order(how.order))


def _scatter(w: Writer, node: Node, x: str, values: str, *indices: str) -> str:
    result, key = node.outputs[0].spec, node.attributes_as(GatherKey).key
    how = _Indexing(w, node, key, indices, result.ndim)
    (whole,) = ops.get("gather").infer([result, *(i.spec for i in node.inputs[2:])], GatherKey(key))
    x, values = (w.cast(each, result.dtype) for each in (x, values))
    updates = w.permute(w.expand(values, whole.shape), shapes.inverse_order(how.result_order))
    # ONNX does not say which of repeated indices wins, so each of them gets the last one's values.
    count, rest = math.prod(how.shape), [result.shape[axis] for axis in how.order[len(indices) :]]
    extents = tuple(result.shape[axis] for axis in how.order[: len(indices)])
    numbers = w.add("Range", *(w.constant(n, dtypes.INT64) for n in (0, count, 1)))
    zeros = _zeros(w, Spec(extents, dtypes.INT64))
    last = w.add("ScatterND", zeros, how.indices, w.reshape(numbers, how.shape), reduction="max")
    winners = w.add("GatherND", last, how.indices)
    updates = w.add("Gather", w.reshape(updates, (count, *rest)), winners)
    assigned = w.add("ScatterND", w.permute(x, how.order), how.indices, updates)
    return w.permute(assigned, shapes.inverse_order(how.order))


def _positions(w: Writer, node: Node) -> str:
    result = node.outputs[0].spec
    return w.reshape(_range(w, result.size, result.dtype), result.shape)


RULES: dict[str, ExportRule] = {
    "add_slices": _add_slices,
    "broadcast_to": lambda w, node, x: w.expand(x, node.outputs[0].shape),
    "check_labels": lambda w, node, labels: labels,
    "check_lengths": lambda w, node, lengths: lengths,
    "concat": lambda w, node, *parts: w.add(
        "Concat", *parts, axis=node.attributes_as(AlongAxis).axis
    ),
    "diagonal": _diagonal,
    "embed": _embed,
    "extent": lambda w, node: w.constant(*node.attributes_as(ExtentValue)),
    "flip": _flip,
    "gather": _gather,
    "index": _index,
    "main_diagonal": _diagonal,
    "permute_dims": lambda w, n, x: w.permute(
        x, permutation(n.attributes_as(Permutation).axes, len(n.inputs[0].shape))
    ),
    "positions": _positions,
    "reshape": lambda w, node, x: w.reshape(x, node.outputs[0].shape),
    "scatter": _scatter,
    "scatter_add": _scatter_add,
}
