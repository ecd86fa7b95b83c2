"""Convolution of N, C, spatial arrays with weights of O, I / groups, spatial."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import NamedTuple, TypeVar

import numpy as np

from strida.core import dtypes, shapes
from strida.core.dims import has_dims, larger
from strida.core.dtypes import Array
from strida.core.errors import DTypeError, ShapeError
from strida.core.pool_config import sizes
from strida.core.rounding import ceil_div
from strida.core.spec import Shape, Spec
from strida.core.window import Windows
from strida.ops import traits
from strida.ops.attributes import Attributes, IntoSlices, Permutation, ToShape
from strida.ops.definition import define
from strida.ops.derivatives import Derivative
from strida.ops.emitting import Operators, TensorLike

WEIGHT_GRADIENT = "conv_weight_grad"  # It takes x and dy.
MOST_SPATIAL_AXES = 3
TYPES = (*dtypes.FLOATS, "int32", "int64")

R = TypeVar("R")


class Convolution(NamedTuple):
    """The attributes of conv. Each of the first three has an entry for each spatial axis."""

    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    is_direct: bool = False  # Whether it must add up its products as written, without Winograd.

    def windows(self, x: Shape, w: Shape) -> tuple[Windows, ...]:
        """Unlike those of pooling, they may lie wholly in the padding."""
        found = []
        axes = zip(x[2:], w[2:], self.stride, self.dilation, self.padding, strict=True)
        for size, window, stride, dilation, (before, after) in axes:
            room = size + before + after - (window - 1) * dilation - 1
            if room < 0 or window < 1 or min(stride, dilation) < 1 or before < 0 or after < 0:
                raise ShapeError(
                    f"no window fits: weights {w} with dilation {self.dilation} and stride "
                    f"{self.stride} do not lie within {x} with padding {self.padding}"
                )
            found.append(Windows(size, room // stride + 1, window, stride, dilation, before, after))
        return tuple(found)


class WeightGradient(NamedTuple):
    """The attributes of conv_weight_grad: the weights' spatial extents, and then those of conv."""

    window: Shape
    stride: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    dilation: tuple[int, ...]
    groups: int = 1
    is_direct: bool = False

    @property
    def convolution(self) -> Convolution:
        return Convolution(self.stride, self.padding, self.dilation, self.groups, self.is_direct)


def check_ranks(x: Shape, w: Shape) -> None:
    if not 1 <= len(x) - 2 <= MOST_SPATIAL_AXES or len(w) != len(x):
        raise ShapeError(
            f"x {x} and the weights {w} each need two axes and then one to three spatial ones"
        )


def _infer(x: Spec, w: Spec, convolution: Convolution) -> Spec:
    check_ranks(x.shape, w.shape)
    dtypes.require(x.dtype, TYPES, "x")
    if w.dtype != x.dtype:
        raise DTypeError(f"x is {x.dtype}, but the weights are {w.dtype}; convert with astype")
    for name in ("stride", "dilation"):
        sizes(getattr(convolution, name), name)
    for pair in convolution.padding:
        if not has_dims(pair):  # Those are checked with the windows.
            sizes(pair, "padding", least=0)
    groups = shapes.as_int(convolution.groups, "groups")
    if groups < 1 or x.shape[1] != w.shape[1] * groups or w.shape[0] % groups:
        raise ShapeError(
            f"x has {x.shape[1]} channels, but weights {w.shape} in {groups} groups need "
            f"{w.shape[1] * groups}, and a first extent that the groups divide"
        )
    outputs = [windows.outputs for windows in convolution.windows(x.shape, w.shape)]
    return Spec((x.shape[0], w.shape[0], *outputs), x.dtype)


def _infer_weight_gradient(x: Spec, dy: Spec, attributes: WeightGradient) -> Spec:
    check_ranks(x.shape, dy.shape)
    dtypes.require(x.dtype, dtypes.FLOATS, "x")
    groups = max(attributes.groups, 1)
    w = Spec((dy.shape[1], x.shape[1] // groups, *attributes.window), x.dtype)
    if dy != (y := _infer(x, w, attributes.convolution)):
        error = DTypeError if dy.shape == y.shape else ShapeError
        raise error(f"dy is {dy}, but the convolution gives {y}")
    return w


def _elements_by_tap(
    x: Array, w: Shape, convolution: Convolution
) -> Iterator[tuple[tuple[EllipsisType | int, ...], Array]]:
    """Each tap's key into the weights, and what it meets, as N, groups, I / groups, pixels."""
    windows = convolution.windows(x.shape, w)
    padded = np.pad(x, [(0, 0), (0, 0), *convolution.padding])
    pixels = math.prod(each.outputs for each in windows)
    for tap in np.ndindex(w[2:]):
        starts = [(each, n * each.dilation) for each, n in zip(windows, tap, strict=True)]
        key = [
            slice(n, n + (each.outputs - 1) * each.stride + 1, each.stride) for each, n in starts
        ]
        yield (..., *tap), padded[:, :, *key].reshape(len(x), convolution.groups, w[1], pixels)


def _reference(x: Array, w: Array, convolution: Convolution) -> Array:
    """One product for each tap."""
    result = _infer(Spec(x.shape, x.dtype), Spec(w.shape, w.dtype), convolution)
    wide = np.float64 if dtypes.is_float(x.dtype) else x.dtype
    groups = convolution.groups
    total = np.zeros((len(x), groups, len(w) // groups, math.prod(result.shape[2:])), wide)
    for tap, elements in _elements_by_tap(x.astype(wide), w.shape, convolution):
        total += w[tap].astype(wide).reshape(groups, len(w) // groups, w.shape[1]) @ elements
    return total.reshape(result.shape).astype(x.dtype)


def _weight_reference(x: Array, dy: Array, attributes: WeightGradient) -> Array:
    specs = Spec(x.shape, x.dtype), Spec(dy.shape, dy.dtype)
    dw, convolution = np.zeros(*_infer_weight_gradient(*specs, attributes)), attributes.convolution
    shape = (len(dy), convolution.groups, len(dw) // convolution.groups, math.prod(dy.shape[2:]))
    rows = dy.astype(np.float64).reshape(shape)
    for tap, elements in _elements_by_tap(x.astype(np.float64), dw.shape, convolution):
        dw[tap] = (rows @ elements.mT).sum(0).reshape(dw.shape[:2])
    return dw


class _Phase(NamedTuple):
    """The positions of x along one axis that have the same remainder by the stride.

    Their gradient is a convolution at stride 1, of some of dy with some of the taps, mirrored.
    """

    elements: slice
    taps: slice
    outputs: slice
    padding: tuple[int, int]
    dilation: int


def _phases(axis: Windows) -> Iterator[_Phase]:
    """Those that any window reaches."""
    common = math.gcd(axis.stride, axis.dilation)
    for first in range(min(axis.stride, axis.size)):
        reaches = {tap: first + axis.before - tap * axis.dilation for tap in range(axis.window)}
        taps = [tap for tap, reach in reaches.items() if reach % axis.stride == 0]
        if not taps:
            continue
        start, count = reaches[taps[-1]] // axis.stride, ceil_div(axis.size - first, axis.stride)
        stop = reaches[taps[0]] // axis.stride + count
        if start < axis.outputs and stop > 0:
            yield _Phase(
                slice(first, None, axis.stride),
                slice(taps[-1], None, -axis.stride // common),
                slice(max(start, 0), stop),
                (max(-start, 0), larger(stop - axis.outputs, 0)),
                axis.dilation // common,
            )


def transposed_by_phase(
    f: Operators, dy: TensorLike, w: TensorLike, axes: Sequence[Windows], convolution: Convolution
) -> TensorLike:
    """The transpose of a convolution with these windows, as a plain one for each phase."""
    groups, (outputs, inputs, *window) = convolution.groups, w.shape
    shape = (dy.shape[0], groups * inputs, *(axis.size for axis in axes))
    w = f.apply("reshape", [w], ToShape((groups, outputs // groups, inputs, *window)))
    w = f.apply("permute_dims", [w], Permutation((0, 2, 1, *range(3, w.ndim))))
    w = f.apply("reshape", [w], ToShape((groups * inputs, outputs // groups, *window)))
    parts, keys = [], []
    for phase in itertools.product(*map(_phases, axes)):
        elements, taps, used, padding, dilation = zip(*phase, strict=True)
        plain = convolution._replace(stride=(1,) * len(phase), padding=padding, dilation=dilation)
        parts.append(f.apply("conv", [dy[:, :, *used], w[:, :, *taps]], plain))
        keys.append((slice(None), slice(None), *elements))
    if not parts:
        return f.apply("broadcast_to", [f.sum(dy[:0], axis=None)], ToShape(shape))
    if parts[0].shape == shape:
        return parts[0]
    return f.apply("add_slices", parts, IntoSlices(shape, tuple(keys)))


def _by_input(
    f: Operators, dy: TensorLike, x2: TensorLike, shape: Shape, attributes: Convolution
) -> TensorLike:
    return transposed_by_phase(f, dy, x2, attributes.windows(shape, x2.shape), attributes)


def _by_weights(
    f: Operators, dy: TensorLike, x: TensorLike, shape2: Shape, attributes: Convolution
) -> TensorLike:
    return f.apply(WEIGHT_GRADIENT, [x, dy], WeightGradient(shape2[2:], *attributes))


# dw is linear in x and in dy. So with its own gradient as the weights, theirs are plain.
_SECOND_DERIVATIVES = (
    Derivative(
        "x2 shape convolution",
        lambda f, dy, x2, shape, convolution: _by_input(f, x2, dy, shape, convolution),
    ),
    Derivative(
        "x convolution", lambda f, dy, x, convolution: f.apply("conv", [x, dy], convolution)
    ),
)


def _taking(record: Callable[..., Attributes], rule: Callable[..., R]) -> Callable[..., R]:
    """For a rule that takes its record whole."""
    return lambda x, other, *options: rule(x, other, record(*options))


# fmt: off
_TRAITS = [traits.PRODUCT, traits.CONVOLUTION, traits.NEEDS_PROGRAM]
define("conv", "Convolution, without a bias",
       _taking(Convolution, _reference), _taking(Convolution, _infer),
       Derivative("x shape2 attributes", _by_weights, of=1),
       Derivative("x2 shape attributes", _by_input, of=0),
       record=Convolution, in_numpy=False,
       traits=[*_TRAITS, traits.TAKES_EPILOGUE, traits.WRITES_ANY_STRIDES,
               traits.FLUSHES_SUBNORMALS])
define(WEIGHT_GRADIENT, "The gradient of conv by its weights",
       _taking(WeightGradient, _weight_reference), _taking(WeightGradient, _infer_weight_gradient),
       *_SECOND_DERIVATIVES, record=WeightGradient, in_numpy=False, traits=_TRAITS)
# fmt: on
