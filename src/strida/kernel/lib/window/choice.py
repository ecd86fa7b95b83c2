"""Picks the reducer or gradient of a pooling operator, with the narrowest types that are exact."""

import math

from strida.core.dtypes import DType
from strida.core.rounding import ceil_div
from strida.core.window import Geometry
from strida.kernel.lang.types import FLOAT32, FLOAT64, INT32, INT64, UINT8, UINT64, Type, narrowest
from strida.kernel.lib.window import gradients, sums
from strida.kernel.lib.window.axis import AxisConfig
from strida.kernel.lib.window.extremes import CountedExtreme, Extreme, FirstExtreme
from strida.kernel.lib.window.gradients import Gradient
from strida.kernel.lib.window.parameters import (
    Parameter,
    Scalar,
    nodata_of,
    power_of,
    substitutes_of,
)
from strida.kernel.lib.window.reducer import Magnitudes, Reducer, Skipping
from strida.ops.pooling.attributes import Pooling

# Longer sums would lose digits in float32.
MOST_FLOAT32_TERMS = 4096
# Up to this power, neither the largest nor the smallest float32 leaves the range of float64.
HIGHEST_UNSCALED_POWER = 6
# A root multiplies the error of the powers by 1 / p, and a power that of a logarithm by p. Beyond
# these, only the slowest ways keep enough digits.
LOWEST_POWER, HIGHEST_POWER = 1 / 16, 64


def reducer_for(pooling: Pooling, geometry: Geometry, dtype: DType) -> Reducer:
    element_type, nodata = Type.of(dtype), nodata_of(pooling, dtype)
    if pooling.selects:
        reducer = _extreme(pooling, geometry, element_type, with_index=pooling.return_indices)
    elif pooling.reducer == "lp":
        reducer = _norm(pooling, geometry, element_type, Type.of(pooling.result_type(dtype)))
    elif pooling.reducer == "sum":
        result = Type.of(pooling.result_type(dtype)).computed
        reducer = sums.Sum(total_type(element_type, geometry.volume), result)
    else:
        reducer = mean = _mean(pooling.count_include_pad, geometry, element_type)
        if nodata is not None and (substitutes := substitutes_of(pooling, dtype)):
            reducer = sums.MeanOffNodata(mean, element_type, nodata, *substitutes)
    return reducer if nodata is None else _skipping(reducer, nodata, geometry, marks_empty=True)


def gradient_for(pooling: Pooling, geometry: Geometry, x: DType, dy: DType) -> Gradient:
    element_type, nodata = Type.of(x), nodata_of(pooling, x)
    overlap = math.prod(ceil_div(w.window, w.stride) for w in geometry.windows)
    total = total_type(Type.of(dy), overlap)

    def skipping_nodata(reducer: Reducer) -> Reducer:
        return reducer if nodata is None else _skipping(reducer, nodata, geometry)

    if pooling.local_argmax:
        return gradients.ToSavedArgmax(sums.Divisor(None), total, None)
    if pooling.selects and pooling.ties == "split":
        counted = CountedExtreme(
            pooling.reducer == "max", element_type.computed, _count_type(geometry)
        )
        return gradients.SplitAmongTies(skipping_nodata(counted), total, nodata)
    if pooling.selects:
        first = pooling.ties == "first"
        kind = gradients.ToFirst if first else gradients.ToAllTies
        return kind(
            skipping_nodata(_extreme(pooling, geometry, element_type, with_index=first)),
            total,
            nodata,
        )
    if pooling.reducer == "avg":
        return gradients.Evenly(
            skipping_nodata(sums.Divisor(pooling.count_include_pad)), total, nodata
        )
    if pooling.reducer == "sum":
        return gradients.Evenly(sums.Divisor(None), total, nodata)
    p = power_of(pooling)
    if p == math.inf:
        counted = CountedExtreme(True, _magnitude_type(element_type), _count_type(geometry))
        return gradients.OfLargestMagnitude(skipping_nodata(Magnitudes(counted)), total, nodata, p)
    if p == 1:
        return gradients.OfSmallNorm(sums.Divisor(None), total, nodata, p)
    if _is_rough(pooling, element_type, Type.of(dy)):
        return gradients.OfSmallNorm(skipping_nodata(sums.PowerSum(p, True)), FLOAT64, nodata, p)
    norm = _norm(pooling, geometry, element_type, FLOAT64)
    rule = gradients.OfWideNorm if overlap > 1 and _is_moderate(pooling) else gradients.OfNorm
    return rule(skipping_nodata(norm), FLOAT64, nodata, p)


def _extreme(pooling: Pooling, geometry: Geometry, element_type: Type, with_index: bool) -> Reducer:
    largest = pooling.reducer == "max"
    if not with_index:
        return Extreme(largest, element_type.computed)
    plane = math.prod(windows.size for windows in geometry.windows)
    # An index as wide as its value is selected by the same mask.
    is_narrow = plane < INT32.highest // 2 and element_type.bits <= 32
    return FirstExtreme(largest, element_type.computed, INT32 if is_narrow else INT64)


def _mean(counts_padding: bool, geometry: Geometry, element_type: Type) -> sums.Mean:
    total = total_type(element_type, geometry.volume)
    if element_type.is_float:
        return sums.Mean(total, total, counts_padding)
    largest_sum = max(element_type.highest, -element_type.lowest) * geometry.volume
    if largest_sum >= sums.EXACT_IN_FLOAT64:
        return sums.WideIntegerMean(_widest(element_type), element_type, counts_padding)
    exact = FLOAT32 if largest_sum < sums.EXACT_IN_FLOAT32 else FLOAT64
    is_fixed = all(AxisConfig.of(windows).window for windows in geometry.windows)
    return sums.IntegerMean(
        total, element_type, counts_padding, exact, geometry.volume if is_fixed else None
    )


def _norm(pooling: Pooling, geometry: Geometry, element_type: Type, result: Type) -> Reducer:
    p = power_of(pooling)
    if p == math.inf:
        return Magnitudes(Extreme(True, _magnitude_type(element_type)))
    if p == 1:
        total = total_type(_magnitude_type(element_type), geometry.volume)
        return Magnitudes(sums.Sum(total, total))
    if not _stays_in_range(pooling, element_type):
        return sums.WideNorm(p) if _is_moderate(pooling) else sums.ScaledNorm(p)
    return sums.Norm(p, _is_rough(pooling, element_type, result))


def _is_moderate(pooling: Pooling) -> bool:
    """Whether p is given at run time, and is neither so small nor so large as to lose digits."""
    return isinstance(power_of(pooling), Parameter) and LOWEST_POWER <= pooling.p <= HIGHEST_POWER


def _stays_in_range(pooling: Pooling, element_type: Type) -> bool:
    return element_type != FLOAT64 and pooling.p <= HIGHEST_UNSCALED_POWER


def _is_rough(pooling: Pooling, element_type: Type, result: Type) -> bool:
    """Whether the error of rough powers is lost in the result's own rounding."""
    is_narrow = result != FLOAT64 and pooling.p >= LOWEST_POWER
    return is_narrow and _stays_in_range(pooling, element_type)


def _skipping(
    reducer: Reducer, nodata: Scalar, geometry: Geometry, marks_empty: bool = False
) -> Reducer:
    # A count as wide as the other fields is masked by the same comparison.
    width = reducer.fields[0].bits if reducer.fields else 32
    needed = UINT8 if reducer.idempotent else narrowest(0, geometry.volume) or UINT64
    return Skipping(reducer, nodata, Type("uint", max(width, needed.bits)), marks_empty)


def total_type(element_type: Type, terms: int) -> Type:
    """The narrowest accumulator for a sum of this many elements."""
    if element_type.is_float:
        return FLOAT64 if terms > MOST_FLOAT32_TERMS else element_type.computed
    return narrowest(element_type.lowest * terms, element_type.highest * terms) or _widest(
        element_type
    )


def _widest(element_type: Type) -> Type:
    return INT64 if element_type.kind == "int" else UINT64


def _magnitude_type(element_type: Type) -> Type:
    return element_type.computed if element_type.is_float else FLOAT64


def _count_type(geometry: Geometry) -> Type:
    return INT32 if geometry.volume <= INT32.highest else INT64
