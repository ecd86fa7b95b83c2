"""Views, joins and indexing, in ONNX."""

from collections.abc import Sequence

import numpy as np

from strida import ops
from strida.compiler.ir import Node, Value
from strida.core import dtypes, shapes
from strida.core.dtypes import Array
from strida.core.spec import Shape, Spec
from strida.export.writer import ExportRule, Writer
from strida.ops.attributes import (
    AlongAxes,
    AlongAxis,
    Attributes,
    BasicIndex,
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


def _sliced(w: Writer, x: str, ranges: Sequence[range]) -> str:
    if not ranges:
        return x
    ends = [BEFORE_THE_FIRST if each.stop < 0 else each.stop for each in ranges]
    columns = [each.start for each in ranges], ends, range(len(ranges)), [r.step for r in ranges]
    return w.add("Slice", x, *map(w.constant, columns))


def _index(w: Writer, node: Node, x: str) -> str:
    entries = [entry for entry in node.attributes_as(BasicIndex).key if entry is not None]
    picks = [range(size)[entry] for size, entry in zip(node.inputs[0].shape, entries, strict=False)]
    ranges = [range(each, each + 1) if isinstance(each, int) else each for each in picks]
    return w.reshape(_sliced(w, x, ranges), node.outputs[0].shape)


def _places(shape: Shape, view: str, attributes: Attributes) -> Array:
    """Where each element of a view lies in the flattened whole."""
    whole = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return ops.get(view).reference([whole], attributes)[0]


def _flip(w: Writer, node: Node, x: str) -> str:
    shape, axis = node.inputs[0].shape, node.attributes_as(AlongAxes).axis
    axes = range(len(shape)) if axis is None else shapes.as_axes(axis, len(shape))
    return _sliced(w, x, [range(size)[:: -1 if n in axes else 1] for n, size in enumerate(shape)])


def _diagonal(w: Writer, node: Node, x: str) -> str:
    places = _places(node.inputs[0].shape, node.op, node.attributes)
    return w.add("Gather", w.reshape(x, (-1,)), w.constant(places))


def _zeros(w: Writer, spec: Spec) -> str:
    return w.expand(w.constant(0, spec.dtype), spec.shape)


def _added_at(w: Writer, result: Value, parts: Sequence[tuple[str, Array]]) -> str:
    total = _zeros(w, Spec((result.spec.size,), result.dtype))
    for part, places in parts:
        values = w.reshape(w.expand(part, places.shape), (places.size,))
        total = w.add("ScatterElements", total, w.constant(places.ravel()), values, reduction="add")
    return w.reshape(total, result.shape)


def _embed(w: Writer, node: Node, x: str) -> str:
    into = node.attributes_as(IntoView)
    return _added_at(w, node.outputs[0], [(x, _places(into.to, into.view, into.view_attributes))])


def _add_slices(w: Writer, node: Node, *parts: str) -> str:
    into = node.attributes_as(IntoSlices)
    places = [_places(into.to, "index", BasicIndex(key)) for key in into.keys]
    return _added_at(w, node.outputs[0], list(zip(parts, places, strict=True)))


class _Indexing:
    """ONNX indexes the leading axes, with the indices stacked along a last one."""

    def __init__(
        self, w: Writer, node: Node, key: IndexedAxes, indices: Sequence[str], ndim: int
    ) -> None:
        common = shapes.broadcast(*(x.shape for x in node.inputs[1:]))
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


def _positions(w: Writer, node: Node) -> str:
    result = node.outputs[0].spec
    return w.reshape(
        w.add("Range", *(w.constant(n, result.dtype) for n in (0, result.size, 1))), result.shape
    )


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
    "flip": _flip,
    "gather": _gather,
    "index": _index,
    "main_diagonal": _diagonal,
    "permute_dims": lambda w, n, x: w.permute(
        x, permutation(n.attributes_as(Permutation).axes, len(n.inputs[0].shape))
    ),
    "positions": _positions,
    "reshape": lambda w, node, x: w.reshape(x, node.outputs[0].shape),
    "scatter_add": _scatter_add,
}
