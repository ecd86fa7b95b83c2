"""Pooling in ONNX: with its own operators where they mean the same, and else axis by axis."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from strida.compiler.ir import Node
from strida.core import dtypes, shapes
from strida.core.dims import has_dims, is_surely_same
from strida.core.dtypes import Array, DType
from strida.core.pool_config import AdaptiveConfig, PoolConfig
from strida.core.window import Geometry, Windows
from strida.export.writer import ExportRule, Inexpressible, Writer
from strida.ops import traits
from strida.ops.pooling.attributes import Pooling

GLOBAL_REDUCTIONS = {"avg": "ReduceMean", "max": "ReduceMax", "min": "ReduceMin"}


def _pool(w: Writer, node: Node, x: str) -> list[str]:
    pooling = node.attributes_as(Pooling)
    geometry, dtype = pooling.geometry(node.inputs[0].shape), node.inputs[0].dtype
    if pooling.nodata is not None or pooling.local_argmax:
        raise Inexpressible("with nodata" if pooling.nodata is not None else "for a gradient")
    if has_dims([each.size for each in geometry.windows]):
        return _over_named_extents(w, pooling, geometry, x, dtype)
    if _is_native(pooling, geometry.windows, dtype):
        pads = [*(each.before for each in geometry.windows), *map(_needed_after, geometry.windows)]
        return _native(w, pooling, geometry, x, pads=pads)
    if pooling.return_indices:
        raise Inexpressible("with indices, for this type or these windows")
    # onnxruntime has its reductions for only a few types.
    wide = (
        dtypes.INT64
        if dtype.kind in "biu" and pooling.reducer in ("max", "min", "sum")
        else dtypes.accumulator(dtypes.inexact(dtype))
    )
    return [
        w.cast(_by_axis(w, pooling, geometry, w.cast(x, wide), wide, dtype), node.outputs[0].dtype)
    ]


def _needed_after(windows: Windows) -> int:
    return max(windows.taps(windows.outputs - 1)[-1] + 1 - windows.size, 0)


def _is_native(pooling: Pooling, axes: Sequence[Windows], dtype: DType) -> bool:
    """Overhang becomes padding, so it must not be counted. onnxruntime limits the padding."""
    is_averaged = pooling.reducer == "avg"
    for each in axes:
        if each.adaptive or max(each.before, _needed_after(each)) >= each.window:
            return False
        if is_averaged and pooling.count_include_pad and _needed_after(each) > each.after:
            return False
    return _has_native_type(pooling, dtype)


def _has_native_type(pooling: Pooling, dtype: DType) -> bool:
    if pooling.reducer == "avg":
        return dtype.name in ("float16", "float32")
    return pooling.selects and dtype.name in ("float16", "float32", "float64")


def _over_named_extents(
    w: Writer, pooling: Pooling, geometry: Geometry, x: str, dtype: DType
) -> list[str]:
    """ONNX's own operators must work out the windows, since attributes cannot depend on extents."""
    config, windows = pooling.config, geometry.windows
    if _has_native_type(pooling, dtype) and isinstance(config, PoolConfig):
        if config.padding in ("same", "same_upper", "same_lower"):
            mode = "SAME_LOWER" if config.padding == "same_lower" else "SAME_UPPER"
            if all(each.dilation == 1 and each.stride <= each.window for each in windows):
                return _native(w, pooling, geometry, x, auto_pad=mode)
        elif all(max(each.before, each.after) < each.window for each in windows):
            pads = [*(each.before for each in windows), *(each.after for each in windows)]
            return _native(w, pooling, geometry, x, pads=pads, ceil_mode=int(config.ceil_mode))
    is_global = isinstance(config, AdaptiveConfig) and all(
        is_surely_same(each.outputs, 1) for each in windows
    )
    if is_global and _has_native_type(pooling, dtype) and not pooling.return_indices:
        return [w.add(GLOBAL_REDUCTIONS[pooling.reducer], x, w.constant(geometry.axes))]
    raise Inexpressible("along a named extent, for this type or these windows")


def _native(w: Writer, pooling: Pooling, geometry: Geometry, x: str, **padding: Any) -> list[str]:
    shape, axes, windows = geometry
    order = (*shapes.other_axes(axes, len(shape)), *axes)
    lead, sizes = [shape[axis] for axis in order[: -len(axes)]], [each.size for each in windows]
    x = w.permute(x, order)
    x = x if len(lead) == 2 else w.reshape(x, (1, math.prod(lead), *sizes))
    options: dict[str, Any] = {
        "kernel_shape": [each.window for each in windows],
        "strides": [each.stride for each in windows],
        "dilations": [each.dilation for each in windows],
        **padding,
    }
    if pooling.reducer == "avg":
        results = [
            w.add("AveragePool", x, count_include_pad=int(pooling.count_include_pad), **options)
        ]
    else:
        x = w.add("Neg", x) if pooling.reducer == "min" else x
        y, *indices = w.add_all(1 + pooling.return_indices, "MaxPool", x, **options)
        results = [w.add("Neg", y) if pooling.reducer == "min" else y]
        results += [w.add("Mod", flat, w.constant(math.prod(sizes))) for flat in indices]
    pooled = (*lead, *(each.outputs for each in windows))
    results = results if len(lead) == 2 else [w.reshape(y, pooled) for y in results]
    return [w.permute(y, shapes.inverse_order(order)) for y in results]


def _positions(windows: Windows) -> Array:
    """A row of taps for each window. Those that a short bin lacks lie far outside."""
    rows = (windows.taps(output) for output in range(windows.outputs))
    return np.array([[*row, *[-(2**62)] * (windows.window - len(row))] for row in rows])


def _by_axis(
    w: Writer, pooling: Pooling, geometry: Geometry, x: str, wide: DType, own: DType
) -> str:
    reducer, ndim, counts = pooling.reducer, len(geometry.input_shape), np.ones(())
    if reducer == "lp":
        x, reducer = w.add("Abs", x), "max" if pooling.p == math.inf else "lp"
        x = w.add("Pow", x, w.constant(pooling.p, wide)) if reducer == "lp" else x
    for axis, windows in zip(geometry.axes, geometry.windows, strict=True):
        positions, trailing = _positions(windows), (1,) * (ndim - axis - 1)
        is_real = (positions >= 0) & (positions < windows.size)
        # In the place of padding stands a real tap, which does not change an extreme.
        stand_ins = np.take_along_axis(positions, is_real.argmax(1)[:, None], 1)
        x = w.add("Gather", x, w.constant(np.where(is_real, positions, stand_ins)), axis=axis)
        if reducer not in ("max", "min"):
            x = w.add(
                "Where",
                w.constant(is_real.reshape(*positions.shape, *trailing), bool),
                x,
                w.constant(0, wide),
            )
        reduction = {"max": "ReduceMax", "min": "ReduceMin"}.get(reducer, "ReduceSum")
        x = w.add(reduction, x, w.constant([axis + 1]), keepdims=0)
        is_counted = (
            positions < windows.size + windows.after if pooling.count_include_pad else is_real
        )
        counts = counts * is_counted.sum(1).reshape(-1, *trailing)
    if reducer == "avg":
        x = w.add("Div", x, w.constant(counts, wide))
        return x if dtypes.is_float(own) else w.add("Round", x)
    return w.add("Pow", x, w.constant(1 / pooling.p, wide)) if reducer == "lp" else x


RULES: dict[str, ExportRule] = dict.fromkeys(traits.POOLING, _pool)
