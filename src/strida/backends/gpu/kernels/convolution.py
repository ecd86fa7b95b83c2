"""Convolution and its weights' gradient, as implicit GEMMs.

Both read x as a matrix that is never stored. It has a line for each *pixel* of the result, and one
for each *term* of a window, which is a tap of one input channel.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.codegen.dialects import THREADS
from strida.backends.gpu.kernels import direct_convolution, direct_weight_gradient
from strida.backends.gpu.kernels.accessors import own_index
from strida.backends.gpu.kernels.gemm import DEPTH, A, GemmTile, TileConfig, TileShape
from strida.core.rounding import ceil_div, round_up
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import loop
from strida.kernel.lang.memory import Variable
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import TRUE, Expr, constant, minimum, where
from strida.kernel.lib.axes import Position, stride_names
from strida.ops.computation import Fused, as_fused
from strida.ops.convolution import Convolution, WeightGradient

# With fewer outputs in a group, as in a depthwise layer, most of a tile would be idle.
FEWEST_OUTPUTS = 8
# The gradient has few tiles and a long sum, so it cuts the pixels into parts for more blocks.
WANTED_BLOCKS, SHORTEST_PART = 256, 256
LONGEST_PART = 8192  # A longer plain sum would lose digits.

Coordinates = dict[int, Expr]  # By the number of the axis.


class Config(NamedTuple):
    tile: TileConfig
    ndim: int
    term_axes: tuple[int, ...]  # The axes of a window, from the one that varies quickest in x.


class _Layer(NamedTuple):
    x: Strided
    w: Strided
    y: Strided
    convolution: Convolution

    @property
    def outputs(self) -> int:
        """Of one group."""
        return self.w.shape[0] // self.convolution.groups

    @property
    def pixels(self) -> int:
        return self.y.spec.size // self.y.shape[1]

    @property
    def terms(self) -> int:
        return math.prod(self.w.shape[1:])

    @property
    def has_channels_last(self) -> bool:
        return self.x.strides[1] == 1

    def config(self, tile: TileConfig) -> Config:
        ndim = len(self.x.shape)
        taps = range(ndim - 1, 1, -1)
        return Config(tile, ndim, (1, *taps) if self.has_channels_last else (*taps, 1))

    def sizes(self, arrays: Sequence[Strided], output_axes: Sequence[int]) -> dict[str, int]:
        """`output_axes` has, for each array, the axis along which its output channels lie."""
        every = [array.strides_in(len(self.x.shape)) for array in arrays]
        sizes = {"1.window": self.w.shape[1], "groups": self.convolution.groups}
        for axis, strides in enumerate(zip(*every, strict=True)):
            sizes.update(zip(stride_names(f"axis {axis}", len(arrays)), strides, strict=True))
        steps = [strides[axis] for strides, axis in zip(every, output_axes, strict=True)]
        sizes.update(zip(stride_names("columns", len(arrays)), steps, strict=True))
        for axis, windows in enumerate(self.convolution.windows(self.x.shape, self.w.shape), 2):
            sizes |= {f"{axis}.{field}": value for field, value in windows._asdict().items()}
        return sizes

    @property
    def largest_index(self) -> int:
        return max(self.x.shape[2:]) + 2 * max(map(max, self.convolution.padding))


def _strides(arrays: Sequence[Strided], output_axes: Sequence[int]) -> list[list[int]]:
    """Each array's stride along the output channels, and then its others."""
    every = [list(array.strides_in(len(arrays[0].shape))) for array in arrays]
    return [[strides.pop(axis), *strides] for strides, axis in zip(every, output_axes, strict=True)]


def plan(
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Convolution | Fused[Convolution],
    shape: TileShape | None = None,
) -> list[Launch]:
    (convolution, _, after), arrays = as_fused(attributes), [*inputs, *outputs]
    layer = _Layer(inputs[0], inputs[1], outputs[0], convolution)
    if layer.outputs < FEWEST_OUTPUTS:
        return direct_convolution.plan(inputs, outputs, attributes)
    extents, groups = (layer.pixels, layer.outputs), convolution.groups
    shape = shape or TileShape.of(groups, *extents, layer.x.dtype.itemsize)
    axes, are_deep = [1, 0, *[1] * (len(arrays) - 2)], (layer.has_channels_last, True)
    tile = TileConfig.of(shape, arrays, after, are_deep, layer.outputs, _strides(arrays, axes))
    sizes = layer.sizes(arrays, axes) | shape.sizes(*extents) | {"depth": layer.terms}
    threads = groups * shape.tiles(*extents) * THREADS
    return [launch_of(generate, layer.config(tile), sizes, threads, arrays, layer.largest_index)]


def plan_weight_gradient(
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: WeightGradient,
    shape: TileShape | None = None,
) -> list[Launch]:
    """Each part fills a dense dw of its own in the workspace, and a second launch adds them up."""
    (x, dy), (dw,), arrays = inputs, outputs, [*inputs, *outputs]
    layer, groups = _Layer(x, dw, dy, attributes.convolution), attributes.groups
    if layer.outputs < FEWEST_OUTPUTS:
        return direct_weight_gradient.plan(inputs, outputs, attributes)
    extents, most_parts = (layer.terms, layer.outputs), ceil_div(layer.pixels, SHORTEST_PART)
    shape = shape or TileShape.of(groups * most_parts, *extents, x.dtype.itemsize)
    tiles = groups * shape.tiles(*extents)
    wanted = min(ceil_div(WANTED_BLOCKS, tiles), most_parts)
    length = round_up(min(ceil_div(layer.pixels, wanted), LONGEST_PART), DEPTH)
    parts, axes = ceil_div(layer.pixels, length), [1, 1, 0]
    are_deep = not layer.has_channels_last, dy.strides[1] != 1
    tile = TileConfig.of(shape, arrays, None, are_deep, layer.outputs, _strides(arrays, axes))
    sizes = layer.sizes(arrays, axes) | shape.sizes(*extents)
    sizes |= {"depth": layer.pixels, "part": length, "part stride 2": dw.spec.size}
    largest, threads = max(layer.largest_index, parts * dw.spec.size), parts * tiles * THREADS
    first = launch_of(generate_weight_gradient, layer.config(tile), sizes, threads, arrays, largest)
    if parts == 1:
        return [first]
    sizes = {"threads": dw.spec.size, "parts": parts}
    second = launch_of(generate_sum_of_parts, Type.of(dw.dtype), sizes, dw.spec.size, [dw], largest)
    nbytes = parts * dw.spec.nbytes
    return [
        first._replace(buffers=((0, 0), (1, 0), (3, 0)), workspace_bytes=nbytes),
        second._replace(buffers=((3, 0), (2, 0)), workspace_bytes=nbytes),
    ]


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    _ForwardTile(config, arguments, block).emit(constant(0), arguments.size("depth"))


def generate_weight_gradient(
    target: None, config: Config, arguments: GpuArguments, block: Expr
) -> None:
    tile, length = _WeightGradientTile(config, arguments, block), arguments.size("part")
    tile.emit(tile.part * length, minimum((tile.part + 1) * length, arguments.size("depth")))


def generate_sum_of_parts(target: None, type: Type, arguments: GpuArguments, block: Expr) -> None:
    index, total = own_index(arguments, block), Variable(constant(0, type))
    with loop(0, arguments.size("parts")) as part:
        total.set(total.get() + arguments.buffer(0, type)[part * arguments.size("threads") + index])
    arguments.buffer(1, type)[index] = total.get()


class _ImplicitTile(GemmTile):
    def __init__(self, config: Config, arguments: GpuArguments, block: Expr) -> None:
        super().__init__(config.tile, arguments, block)
        self._config = config
        self.part, self._group = arguments.divided(self.batch, "groups")

    def _pixel(self, index: Expr) -> Coordinates:
        pixel = {}
        for axis in reversed(range(2, self._config.ndim)):
            index, pixel[axis] = self.arguments.divided(index, f"{axis}.outputs")
        return pixel | {0: index}

    def _term(self, index: Expr) -> Coordinates:
        term, (*inner, outermost) = {}, self._config.term_axes
        for axis in inner:
            index, term[axis] = self.arguments.divided(index, f"{axis}.window")
        return term | {outermost: index}

    def _at(self, coordinates: Coordinates) -> Position:
        named = ((f"axis {axis}", place) for axis, place in coordinates.items())
        return Position(self.arguments, tuple(named))

    def _in_output(self, column: Expr, coordinates: Coordinates) -> Position:
        return self._at(coordinates).moved("columns", self._group * self.size("columns") + column)

    def _element(self, pixel: Coordinates, term: Coordinates) -> Expr:
        """Of x, or zero in the padding."""
        size, is_real = self.size, TRUE
        element = {0: pixel[0], 1: self._group * size("1.window") + term[1]}
        for axis in range(2, self._config.ndim):
            start = pixel[axis] * size(f"{axis}.stride") - size(f"{axis}.before")
            element[axis] = start + term[axis] * size(f"{axis}.dilation")
            is_real &= (element[axis] >= 0) & (element[axis] < size(f"{axis}.size"))
        x = self.arguments.buffer(A, self.tile.accessors[A].element_type)
        return where(is_real, x[where(is_real, self._at(element).offset(A), 0)], 0)


class _ForwardTile(_ImplicitTile):
    """The rows are pixels, and K the terms."""

    def line(self, operand: int, index: Expr) -> Callable[[Expr], Expr]:
        if operand == A:
            pixel = self._pixel(index)
            return lambda k: self._element(pixel, self._term(k))
        return lambda k: self.accessors[operand].load(self._in_output(index, self._term(k)))

    def position(self, row: Expr, column: Expr) -> Position:
        return self._in_output(column, self._pixel(row))


class _WeightGradientTile(_ImplicitTile):
    """The rows are terms, and K the pixels."""

    def line(self, operand: int, index: Expr) -> Callable[[Expr], Expr]:
        if operand == A:
            term = self._term(index)
            return lambda k: self._element(self._pixel(k), term)
        return lambda k: self.accessors[operand].load(self._in_output(index, self._pixel(k)))

    def position(self, row: Expr, column: Expr) -> Position:
        return self._in_output(column, self._term(row)).moved("part", self.part)
