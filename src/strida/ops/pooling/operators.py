"""The pooling operators and their gradients.

A gradient operator takes (x, dy). It may also be given y, which a back end is free to use or to
recompute; the median's gradient must be. It may take dy alone where `Pooling.gradient_reads_x` is
false. With `Pooling.local_argmax` it takes the saved argmax in place of x.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from strida.core import dtypes
from strida.core.dims import has_dims
from strida.core.errors import ArgumentError, ShapeError
from strida.core.pool_config import AdaptiveConfig
from strida.core.rounding import ceil_div
from strida.core.spec import Shape, Spec
from strida.core.window import Geometry
from strida.ops import traits
from strida.ops.derivatives import ALL_INPUTS, Derivative, Saving
from strida.ops.emitting import Operators, TensorLike
from strida.ops.pooling import reference as pooling_reference
from strida.ops.pooling import second_derivatives
from strida.ops.pooling.attributes import TIE_RULES, Pooling, position_of_dy
from strida.ops.registry import Operator, add

LOCAL_ARGMAX = np.dtype("uint8")
MOST_OVERLAP_FOR_LOCAL_ARGMAX = 15
MOST_TAPS = 2**53
MOST_SORTED_TAPS = 2**24
# Exact means of wide integers divide in 64-bit steps, with 32 bits to spare for the divisor.
MOST_TAPS_OF_WIDE_INTEGERS = 2**31 - 1


def _checked_geometry(x: Spec, pooling: Pooling) -> Geometry:
    takes_bool = pooling.selects or pooling.reducer == "mode"
    dtypes.require(x.dtype, dtypes.ORDERED if takes_bool else dtypes.NUMBERS, "x")
    pooling.nodata_in(x.dtype)
    geometry = pooling.geometry(x.shape)
    wide_mean = pooling.reducer == "avg" and x.dtype.kind in "iu" and x.dtype.itemsize > 1
    limit = (
        MOST_TAPS_OF_WIDE_INTEGERS
        if wide_mean
        else MOST_SORTED_TAPS
        if pooling.sorts
        else MOST_TAPS
    )
    if geometry.volume > limit:
        raise ShapeError(
            f"a window has {geometry.volume} cells, but the limit for {x.dtype} is {limit}"
        )
    return geometry


def _check_attributes(name: str, pooling: Pooling) -> None:
    """The public functions cannot get these wrong, but a damaged program file can."""
    is_named = name.removeprefix("adaptive_") == f"{pooling.reducer}_pool"
    has_indices = pooling.return_indices or pooling.local_argmax
    if (
        not is_named
        or (has_indices and not pooling.selects)
        or pooling.ties not in TIE_RULES
        or not pooling.p > 0
    ):
        raise ArgumentError(f"{name} cannot have the options {pooling}")


def _infer(name: str, inputs: Sequence[Spec], pooling: Pooling) -> tuple[Spec, ...]:
    _check_attributes(name, pooling)
    (x,) = inputs
    shape = _checked_geometry(x, pooling).output_shape
    y = Spec(shape, pooling.result_type(x.dtype))
    return (
        (y, Spec(shape, LOCAL_ARGMAX if pooling.local_argmax else dtypes.INT64))
        if pooling.return_indices
        else (y,)
    )


def _infer_gradient(name: str, inputs: Sequence[Spec], pooling: Pooling) -> tuple[Spec, ...]:
    _check_attributes(name, pooling)
    dy = inputs[position_of_dy(len(inputs))]
    dtypes.require(dy.dtype, dtypes.FLOATS, "dy")
    if pooling.local_argmax and inputs[0] != Spec(dy.shape, LOCAL_ARGMAX):
        raise ShapeError(f"the tags are {inputs[0]}, but dy is {dy}")
    if len(inputs) > 1 and not pooling.local_argmax:
        x = inputs[0]
    elif pooling.input_shape is None or pooling.gradient_reads_x:
        raise ArgumentError("this gradient depends on the values of x, so its shape is not enough")
    else:
        x = Spec(pooling.input_shape, dy.dtype)
    expected = _checked_geometry(x, pooling).output_shape
    if dy.shape != expected:
        raise ShapeError(f"dy has shape {dy.shape}, but pooling {x.shape} gives {expected}")
    if pooling.sorts and list(inputs[2:]) != [Spec(expected, x.dtype)]:
        raise ShapeError(f"the median's gradient also takes y, as {Spec(expected, x.dtype)}")
    return (Spec(x.shape, dy.dtype),)


def _derivative(
    name: str, f: Operators, dy: TensorLike, shape: Shape, pooling: Pooling, *saved: TensorLike
) -> TensorLike:
    """`saved` is x or the argmax, if either is read, and then the median's y."""
    attributes = pooling._replace(return_indices=False, input_shape=shape)
    return f.apply(f"{name}_grad", [*saved[:1], dy, *saved[1:]], attributes)


def _saving(inputs: Sequence[Spec], pooling: Pooling) -> Saving:
    pooling = with_local_argmax(inputs, pooling)
    if pooling.sorts:
        return Saving(pooling)
    saved = "y2" if pooling.local_argmax else "x" if pooling.gradient_reads_x else ""
    return Saving(pooling, f"shape attributes {saved}")


def with_local_argmax(inputs: Sequence[Spec], pooling: Pooling) -> Pooling:
    """The options for a forward pass that saves a one-byte argmax, where that is possible.

    The gradient then reads those bytes in place of x, which saves both memory and time.
    """
    if not pooling.selects or pooling.ties != "first":
        return pooling
    if pooling.nodata is not None or pooling.return_indices:
        return pooling
    if isinstance(pooling.config, AdaptiveConfig) and has_dims(inputs[0].shape):
        return pooling  # Its bins would have to come out even for all extents.
    windows = pooling.geometry(inputs[0].shape).windows
    fits = math.prod(w.extent for w in windows) <= 256 and not any(w.adaptive for w in windows)
    # With more windows over each element, comparing every window's argmax is slow, and the kernel
    # does better to scatter by full indices.
    pays = math.prod(ceil_div(w.window, w.stride) for w in windows) <= MOST_OVERLAP_FOR_LOCAL_ARGMAX
    return pooling._replace(return_indices=True, local_argmax=True) if fits and pays else pooling


# Each one's summary, and the values that its gradient may read.
# With `nodata`, the gradients of sums and averages read "x" too, to find the missing elements.
FAMILY = {
    "max_pool": ("The largest element of each window", "x y2"),
    "min_pool": ("The smallest element of each window", "x y2"),
    "avg_pool": ("The mean of each window", ""),
    "sum_pool": ("The sum of each window", ""),
    "lp_pool": ("The p-norm of each window", "x"),
    "adaptive_max_pool": ("The largest element of each bin", "x y2"),
    "adaptive_avg_pool": ("The mean of each bin", ""),
}

_FUSING = (traits.TAKES_PROLOGUE, traits.TAKES_EPILOGUE)


def _register(name: str, summary: str, reads: str | None, sorts: bool = False) -> None:
    """Without `reads`, it has no gradient."""
    gradient = []
    if reads is not None:
        gradient = [
            Derivative(f"shape attributes {reads}", partial(_derivative, name), saving=_saving)
        ]
        _register_gradient(name, sorts)
    own = () if sorts else (traits.POOLING, traits.WRITES_ANY_STRIDES, *_FUSING)
    infer = partial(_infer, name)
    add(Operator(name, summary, infer, pooling_reference.forward, gradient, Pooling, own))


def _register_gradient(name: str, sorts: bool) -> None:
    add(
        Operator(
            f"{name}_grad",
            f"The gradient of {name}",
            partial(_infer_gradient, name),
            pooling_reference.backward,
            [
                Derivative(
                    "xs attributes", partial(second_derivatives.gradient, name), of=ALL_INPUTS
                )
            ],
            Pooling,
            () if sorts else (traits.POOLING_GRADIENT, *_FUSING),
        )
    )


for _name, (_summary, _reads) in FAMILY.items():
    _register(_name, _summary, _reads)
# A median or a mode needs the whole window at once, so it cannot use the reduction schedules. These
# have kernels of their own, and nothing fuses with them.
_register("median_pool", "The middle element of each window", "x y", sorts=True)
_register("mode_pool", "The most frequent element of each window", None, sorts=True)
