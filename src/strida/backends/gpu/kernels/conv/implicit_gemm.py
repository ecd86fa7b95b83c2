"""Convolution and its weights' gradient, as implicit GEMMs.

Both read x as a matrix that is never stored, with a line for each pixel and one for each term.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import AccessorConfig, lanes_for
from strida.backends.gpu.kernels.conv import parts
from strida.backends.gpu.kernels.conv.layer import Layer, split_strides
from strida.backends.gpu.kernels.epilogue import epilogue_or_copy
from strida.backends.gpu.kernels.gemm.product import A, B, Line, Product, ProductConfig
from strida.backends.gpu.kernels.gemm.tile import Tile
from strida.backends.gpu.target import GpuTarget
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import TRUE, Expr
from strida.kernel.lib.axes import Position, stride_names
from strida.ops.computation import Computation

Coordinates = dict[int, Expr]  # By the number of the axis.


class Config(NamedTuple):
    tile: Tile
    product: ProductConfig
    term_axes: tuple[int, ...]


def plan(
    target: GpuTarget,
    layer: Layer,
    others: Sequence[Strided],
    after: Computation,
    tile: Tile | None,
) -> list[Launch]:
    """`others` are the arrays of the epilogue."""
    extents = layer.convolution.groups, layer.pixels, layer.outputs
    tile = Tile.of(target, *extents, layer.x.dtype.itemsize, tile)
    arrays, axes = [layer.x, layer.packed_weights(), *others], [1, 0, *[1] * len(others)]
    accessors = _accessors(layer, tile, arrays, axes)
    product = ProductConfig(after, accessors, (layer.has_channels_last, False))
    sizes = _sizes(layer, arrays, axes) | tile.sizes(product, *extents)
    sizes |= {"depth": layer.terms, f"depth stride {B}": layer.w.shape[0]}
    config, threads = Config(tile, product, layer.term_axes), sizes["threads"]
    launch = launch_of(generate, config, sizes, threads, arrays, layer.largest_index)
    return [layer.packing(target), launch]


def plan_weight_gradient(target: GpuTarget, layer: Layer, tile: Tile | None) -> list[Launch]:
    (x, dw, dy, convolution), extents = layer, (layer.terms, layer.outputs)
    groups, arrays, axes = convolution.groups, [x, dy, dw], [1, 1, 0]
    tile = Tile.of(target, groups * parts.most_parts(layer), *extents, x.dtype.itemsize, tile)
    # The registers of a tile leave room for half as many blocks as other kernels have.
    wanted = ceil_div(target.wanted_blocks // 2, groups * tile.tiles(*extents))
    are_deep = not layer.has_channels_last, dy.strides[1] != 1
    copy = epilogue_or_copy(None, dw.dtype)
    product = ProductConfig(copy, _accessors(layer, tile, arrays, axes), are_deep)
    sizes = _sizes(layer, arrays, axes) | parts.part_sizes(layer, wanted)
    sizes |= tile.sizes(product, sizes["parts"] * groups, *extents)
    config, threads = Config(tile, product, layer.term_axes), sizes["threads"]
    first = launch_of(generate_weight_gradient, config, sizes, threads, arrays, layer.largest_index)
    return parts.with_sum_of_parts(first, dw)


def _accessors(
    layer: Layer, tile: Tile, arrays: Sequence[Strided], channel_axes: Sequence[int]
) -> tuple[AccessorConfig, ...]:
    """All lanes lie along channels: those of x along the input's, and the others the output's."""
    stored = min(lanes_for(layer.outputs, layer.x.dtype.itemsize), tile.result_lanes)
    accessors = []
    for n, (array, axis) in enumerate(zip(arrays, channel_axes, strict=True)):
        type, strides = Type.of(array.dtype), split_strides(array, layer.ndim, axis)
        if n > B:
            accessors.append(AccessorConfig.of(type, stored, *strides))
        else:
            channels = layer.w.shape[1] if n == A else layer.outputs
            accessors.append(AccessorConfig.widest(type, tile[n].most_lanes, channels, *strides))
    return tuple(accessors)


def _sizes(layer: Layer, arrays: Sequence[Strided], channel_axes: Sequence[int]) -> dict[str, int]:
    steps = [x.strides_in(layer.ndim)[n] for x, n in zip(arrays, channel_axes, strict=True)]
    return layer.sizes(arrays) | dict(zip(stride_names("columns", len(arrays)), steps, strict=True))


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    product_of = functools.partial(_Forward, config, arguments)
    config.tile.emit(config.product, product_of, arguments, block)


def generate_weight_gradient(
    target: None, config: Config, arguments: GpuArguments, block: Expr
) -> None:
    product_of = functools.partial(_WeightGradient, config, arguments)
    config.tile.emit(config.product, product_of, arguments, block)


class _Implicit(Product):
    def __init__(self, config: Config, arguments: GpuArguments, batch: Expr) -> None:
        super().__init__(config.product, arguments)
        self._term_axes, self._pixel_axes = config.term_axes, range(2, len(config.term_axes) + 1)
        self._part, self._group = arguments.divided(batch, "groups")

    def _pixel(self, index: Expr) -> Coordinates:
        pixel = {}
        for axis in reversed(self._pixel_axes):
            index, pixel[axis] = self.arguments.divided(index, f"{axis}.outputs")
        return pixel | {0: index}

    def _term(self, index: Expr) -> Coordinates:
        term, (*inner, outermost) = {}, self._term_axes
        for axis in inner:
            index, term[axis] = self.arguments.divided(index, f"{axis}.window")
        return term | {outermost: index}

    def _at(self, coordinates: Coordinates) -> Position:
        named = ((f"axis {axis}", place) for axis, place in coordinates.items())
        return Position(self.arguments, tuple(named))

    def _in_output(self, column: Expr, coordinates: Coordinates) -> Position:
        return self._at(coordinates).moved("columns", self._group * self.size("columns") + column)

    def _elements(self, pixel: Coordinates, term: Coordinates) -> Expr:
        """Of x, or zeros in the padding."""
        size, is_real = self.size, TRUE
        element = {0: pixel[0], 1: self._group * size("1.window") + term[1]}
        for axis in self._pixel_axes:
            start = pixel[axis] * size(f"{axis}.stride") - size(f"{axis}.before")
            element[axis] = start + term[axis] * size(f"{axis}.dilation")
            is_real &= (element[axis] >= 0) & (element[axis] < size(f"{axis}.size"))
        return self.accessors[A].load_if(is_real, self._at(element))


class _Forward(_Implicit):
    """The rows are pixels, and K the terms."""

    def line(self, operand: int, index: Expr) -> Line:
        if operand == A:
            pixel = self._pixel(index)
            return lambda k: self._elements(pixel, self._term(k))
        return lambda k: self.accessors[B].load(self._in_output(index, {}).moved("depth", k))

    def position(self, row: Expr, column: Expr) -> Position:
        return self._in_output(column, self._pixel(row))


class _WeightGradient(_Implicit):
    """The rows are terms, and K the pixels of one part."""

    def line(self, operand: int, index: Expr) -> Line:
        if operand == A:
            term = self._term(index)
            return lambda k: self._elements(self._pixel(k), term)
        return lambda k: self.accessors[B].load(self._in_output(index, self._pixel(k)))

    def position(self, row: Expr, column: Expr) -> Position:
        return self._in_output(column, self._term(row)).moved("part", self._part)

    def depth_range(self) -> tuple[Expr, Expr]:
        return parts.pixels_of(self.arguments, self._part)
