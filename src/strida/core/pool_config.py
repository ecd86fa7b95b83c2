"""Pooling geometry as users write it, before a shape is known."""

import functools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias, TypeGuard, TypeVar, cast

import numpy as np

from strida.core.dims import Dim
from strida.core.dims.substitution import specialised
from strida.core.errors import ArgumentError, ShapeError, blame
from strida.core.layout import MOST_POOLED_AXES, check_layout, pooled_axes
from strida.core.spec import Shape
from strida.core.window import Geometry, Windows, bins, same_padding, sliding

Sizes: TypeAlias = int | Sequence[int]
Padding: TypeAlias = int | str | Sequence[int | Sequence[int]]
T = TypeVar("T")

PADDING_NAMES = ("valid", "same", "same_upper", "same_lower")
# Far above any real use, and low enough that kernels' 64-bit index arithmetic cannot overflow.
LARGEST_SIZE = 2**40


@dataclass(frozen=True)
class PoolConfig:
    """A reusable pooling geometry, which any pooling function takes in place of `window`."""

    window: Sizes
    _: KW_ONLY
    stride: Sizes | None = None
    padding: Padding = 0
    dilation: Sizes = 1
    ceil_mode: bool = False
    layout: str | None = None

    def __post_init__(self) -> None:
        if self.layout is not None:
            check_layout(self.layout)
        checked = {
            "window": sizes(self.window, "window"),
            "stride": sizes(self.window if self.stride is None else self.stride, "stride"),
            "padding": _padding(self.padding),
            "dilation": sizes(self.dilation, "dilation"),
            "ceil_mode": flag(self.ceil_mode, "ceil_mode"),
        }
        for name, value in checked.items():
            object.__setattr__(self, name, specialised(value))  # Kernels are made for a window.

    def output_shape(self, shape: Sequence[int]) -> Shape:
        """The shape of the result of pooling an array of this shape."""
        return self._geometry(as_shape(shape)).output_shape

    @classmethod
    def infer(cls, input_size: Sizes, output_size: Sizes, window: Sizes) -> "PoolConfig":
        """The stride and padding with which `window` turns `input_size` into `output_size`.

        Sizes cover the pooled axes only. The stride is the workable one nearest to the ratio of
        the sizes, and the padding is the least that it needs, with any odd element first.
        """
        with blame("PoolConfig.infer"):
            named = {"input_size": input_size, "output_size": output_size, "window": window}
            given = {name: sizes(value, name) for name, value in named.items()}
            lengths = [len(value) for value in given.values() if isinstance(value, tuple)]
            rank = max(lengths, default=1)
            if not 1 <= rank <= MOST_POOLED_AXES:
                raise ShapeError(f"sizes must cover the one to three pooled axes only, not {rank}")
            columns = [per_axis(value, rank, name) for name, value in given.items()]
            strides, paddings = zip(*map(_infer_axis, *columns), strict=True)
        if not lengths:
            return cls(window, stride=strides[0], padding=paddings)
        return cls(window, stride=strides, padding=paddings)

    def _geometry(self, shape: Shape) -> Geometry:
        axes = pooled_axes(shape, self.layout)
        windows = []
        for position, axis in enumerate(axes):
            window, stride, dilation = (
                per_axis(getattr(self, name), len(axes), name)[position]
                for name in ("window", "stride", "dilation")
            )
            extent = Windows(0, 0, window, stride, dilation).extent
            padding = self._padding_of(position, len(axes), shape[axis], extent, stride)
            with blame(f"axis {axis} of shape {shape}"):
                as_size(extent, "the dilated window")
                windows.append(
                    sliding(shape[axis], window, stride, dilation, padding, self.ceil_mode)
                )
        return Geometry(shape, axes, tuple(windows))

    def _spelled_out(
        self, spatial: Shape, windows: Shape
    ) -> tuple[Shape, tuple[tuple[int, int], ...], Shape]:
        """The stride, the (before, after) padding and the dilation of each axis."""
        rank, given = len(spatial), cast(Any, self)
        strides = per_axis(given.stride, rank, "stride")
        dilations = per_axis(given.dilation, rank, "dilation")
        axes = enumerate(zip(spatial, windows, strides, dilations, strict=True))
        paddings = tuple(
            self._padding_of(position, rank, size, (window - 1) * dilation + 1, stride)
            for position, (size, window, stride, dilation) in axes
        )
        return strides, paddings, dilations

    def _padding_of(
        self, position: int, rank: int, size: int, extent: int, stride: int
    ) -> tuple[int, int]:
        if self.padding == "valid":
            return 0, 0
        if isinstance(self.padding, str):
            return same_padding(
                size, extent, stride, odd_element_first=self.padding == "same_lower"
            )
        padding: Any = self.padding
        if isinstance(padding, tuple) and len(padding) == 1 and isinstance(padding[0], tuple):
            padding *= rank  # A lone (before, after) pair serves every axis, as a lone int does.
        entry = per_axis(padding, rank, "padding")[position]
        return entry if isinstance(entry, tuple) else (entry, entry)


@dataclass(frozen=True)
class AdaptiveConfig:
    """Pooling into a fixed number of bins. A size of None keeps that axis as it is."""

    output_size: int | tuple[int | None, ...]
    layout: str | None = None

    @classmethod
    def of(cls, output_size: object, layout: str | None) -> "AdaptiveConfig":
        if not _is_sequence(output_size):
            return cls(specialised(as_size(output_size, "output_size")), layout)
        checked = tuple(n if n is None else as_size(n, "output_size") for n in output_size)
        return cls(specialised(checked), layout)

    def _geometry(self, shape: Shape) -> Geometry:
        axes = pooled_axes(shape, self.layout)
        given: int | tuple[int | None, ...] | None = self.output_size
        wanted = per_axis(given, len(axes), "output_size")
        windows = []
        for axis, outputs in zip(axes, wanted, strict=True):
            with blame(f"axis {axis} of shape {shape}"):
                windows.append(bins(shape[axis], outputs or shape[axis]))
        return Geometry(shape, axes, tuple(windows))


def geometry_of(config: PoolConfig | AdaptiveConfig, shape: Shape) -> Geometry:
    """The windows that `config` lays over an array of this shape."""
    return config._geometry(shape) if Dim in map(type, shape) else _known_geometry(config, shape)


@functools.lru_cache(256)
def _known_geometry(config: PoolConfig | AdaptiveConfig, shape: Shape) -> Geometry:
    return config._geometry(shape)


def _infer_axis(size: int, outputs: int, window: int) -> tuple[int, tuple[int, int]]:
    stride = max((size + outputs // 2) // outputs, 1)
    # Below `least` another window fits; above `most` the end windows miss the data.
    least = max((size - window) // outputs + 1, 1)
    most = (size + window - 2) // (outputs - 1) if outputs > 1 else max(stride, least)
    if least > most:
        raise ShapeError(f"no stride and padding turn {size} cells into {outputs} with {window=}")
    stride = min(max(stride, least), most)
    total = max((outputs - 1) * stride + window - size, 0)
    return stride, (total - total // 2, total // 2)


def _is_sequence(value: object) -> TypeGuard[Iterable[object]]:
    return isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def as_size(value: object, name: str, least: int = 1) -> int:
    """A symbolic extent stays one."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer | Dim):
        raise ShapeError(f"{name} must be made of integers, but got {value!r}")
    if not least <= value <= LARGEST_SIZE:
        raise ShapeError(f"{name} must be at least {least} and at most 2**40, but got {value}")
    return cast(int, value) if type(value) is Dim else operator.index(value)


def sizes(value: object, name: str, least: int = 1) -> int | tuple[int, ...]:
    """An int, or a tuple with one for each axis."""
    if _is_sequence(value):
        return tuple(as_size(entry, name, least) for entry in value)
    return as_size(value, name, least)


def as_shape(value: object) -> Shape:
    shape = sizes(value, "a shape", least=0)
    return shape if isinstance(shape, tuple) else (shape,)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, int | np.integer | np.bool_) or value not in (0, 1):
        raise ArgumentError(f"{name} must be True or False, but got {value!r}")
    return bool(value)


def per_axis(value: T | tuple[T, ...], rank: int, name: str) -> tuple[T, ...]:
    if not isinstance(value, tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ShapeError(f"{name} {value} needs one entry for each of the {rank} pooled axes")
    return value


def _padding(value: object) -> Padding:
    if isinstance(value, str):
        if value not in PADDING_NAMES:
            raise ShapeError(f"padding {value!r} is not one of {', '.join(PADDING_NAMES)}")
        return value
    if not _is_sequence(value):
        return as_size(value, "padding", least=0)
    entries = tuple(sizes(entry, "padding", least=0) for entry in value)
    if any(isinstance(entry, tuple) and len(entry) != 2 for entry in entries):
        raise ShapeError(f"padding {entries} needs an int or a (before, after) pair for each axis")
    return entries
