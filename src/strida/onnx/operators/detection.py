"""The operators of object detectors."""

import functools
from collections.abc import Sequence
from types import EllipsisType

import numpy as np

import strida as sd
from strida.core import shapes
from strida.core.dtypes import Array
from strida.functions.types import cast, floating
from strida.onnx.operators.sampling import linear_taps, weighted_taps
from strida.onnx.operators.table import operator
from strida.onnx.operators.values import along, on_host, tensor
from strida.tensor.tensor import Tensor


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    max_boxes: Tensor | None = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    limit, overlap, lowest = (
        default if given is None else on_host(given).reshape(())
        for given, default in [(max_boxes, 0), (iou_threshold, 0), (score_threshold, -np.inf)]
    )
    first, second = np.split(on_host(boxes), 2, axis=-1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    low, high, chosen = np.minimum(first, second), np.maximum(first, second), []
    for sample, label in np.ndindex(scores.shape[:2]):
        class_scores = on_host(scores)[sample, label]
        candidates = np.flatnonzero(class_scores > lowest)
        candidates = candidates[np.argsort(-class_scores[candidates], kind="stable")]
        for _ in range(min(int(limit), len(candidates))):
            if not len(candidates):
                break
            best, candidates = candidates[0], candidates[1:]
            chosen.append((sample, label, best))
            candidates = candidates[~(_iou(low[sample], high[sample], best, candidates) > overlap)]
    return tensor(chosen, np.int64).reshape(-1, 3)


def _iou(low: Array, high: Array, box: int, others: Array) -> Array:
    """Intersection over union."""
    sides = np.minimum(high[box], high[others]) - np.maximum(low[box], low[others])
    common = sides.clip(0).prod(1)
    union = (high[box] - low[box]).prod() + (high[others] - low[others]).prod(1) - common
    ratios: Array = common / union
    return ratios


@operator("RoiAlign")
def roi_align(
    x: Tensor,
    regions: Tensor,
    batch_indices: Tensor,
    *,
    coordinate_transformation_mode: str = "",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    opset: int,
) -> Tensor:
    shapes.one_of(mode, ("avg", "max"), "mode")
    is_centred = coordinate_transformation_mode == "half_pixel" or (
        opset >= 16 and not coordinate_transformation_mode
    )
    corners = floating(regions)[:, ::-1] * spatial_scale - 0.5 * is_centred
    starts, extents = corners[:, 2:], corners[:, :2] - corners[:, 2:]
    bins = np.array([output_height, output_width], corners.dtype)
    steps = (extents if is_centred else sd.maximum(extents, 1)) / bins

    def pooled(chosen: Array | EllipsisType, counts: Sequence[int]) -> Tensor:
        return _pool_bins(
            x, batch_indices[chosen], starts[chosen], steps[chosen], bins, counts, mode
        )

    if sampling_ratio > 0:
        return cast(pooled(..., (sampling_ratio,) * 2), x.dtype)
    # A region gets about one sample point per pixel, so regions of like size are pooled together.
    counts = np.ceil(on_host(steps)).clip(1).astype(int)
    result = np.empty((len(regions), x.shape[1], output_height, output_width), x.dtype)
    for pair in np.unique(counts, axis=0):
        chosen = np.flatnonzero((counts == pair).all(1))
        result[chosen] = on_host(pooled(chosen, pair.tolist()))
    return tensor(result)


def _pool_bins(
    x: Tensor,
    batch_indices: Tensor,
    starts: Tensor,
    steps: Tensor,
    bins: Array,
    counts: Sequence[int],
    mode: str,
) -> Tensor:
    """Pool each bin's sample points, on the axes region, bin y, point y, bin x and point x."""
    coordinates, is_inside = [], tensor(True)
    for axis, size in enumerate(x.shape[2:]):
        offsets = (
            np.arange(int(bins[axis]))[:, None] + (np.arange(counts[axis]) + 0.5) / counts[axis]
        )
        offsets = offsets.astype(bins.dtype).reshape(*offsets.shape, *[1] * (2 - 2 * axis))
        coordinate = along(starts[:, axis], 0, 5) + along(steps[:, axis], 0, 5) * offsets
        coordinates.append(sd.clip(coordinate, 0.0, size - 1.0))
        is_inside = is_inside & (coordinate >= -1) & (coordinate <= size)
    terms = weighted_taps(x, along(batch_indices, 0, 5), linear_taps(coordinates))
    points = sd.where(
        is_inside[..., None], functools.reduce(sd.add if mode == "avg" else sd.maximum, terms), 0
    )
    return sd.moveaxis(points.mean((2, 4)) if mode == "avg" else points.max((2, 4)), -1, 1)
