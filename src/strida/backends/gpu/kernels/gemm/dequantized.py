"""The kernel of `matmul_dequantized`, which widens the levels of B as it loads them.

Models store levels in several ways, so a first launch packs them into one: 32-bit words along K,
column after column. For a constant, that is done once.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import joined, own_index
from strida.backends.gpu.kernels.gemm import matmul
from strida.backends.gpu.kernels.gemm.product import A, B, Line
from strida.backends.gpu.kernels.gemm.tile import Tile
from strida.backends.gpu.target import GpuTarget
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.types import FLOAT32, INT32, UINT32, Type
from strida.kernel.lang.values import Expr, constant, minimum
from strida.ops.computation import Fused, as_fused
from strida.ops.quantised import Blocks

SCALES, ZEROS = 2, 3  # Among the arrays.


class Config(NamedTuple):
    matmul: matmul.Config
    blocks: Blocks


class PackConfig(NamedTuple):
    unit: Type  # What the stored levels share: a byte, or a word of a strip.
    blocks: Blocks


def plan(
    target: GpuTarget,
    inputs: Sequence[Strided],
    outputs: Sequence[Strided],
    attributes: Blocks | Fused[Blocks],
    tile: Tile | None = None,
) -> list[Launch]:
    (a, w, scales, zeros, *further), (blocks, _, after) = inputs, as_fused(attributes)
    depth, columns = a.shape[-1], scales.shape[1]
    words = ceil_div(depth, blocks.per_word)
    # Offsets into the packed matrix count levels, as if each had a byte.
    levels = Strided((depth, columns), np.dtype("uint8"), (1, words * blocks.per_word))
    rows = [Strided((1, columns), x.dtype, (0, x.strides[1])) for x in (scales, zeros)]
    arrays = [a, levels, *rows, *further, *outputs]
    config, sizes = matmul.Matrices(arrays, after).planned(target, tile)
    sizes |= {"block": blocks.size}
    sizes |= {f"block stride {n}": inputs[n].strides[0] for n in (SCALES, ZEROS)}
    reached = [*arrays, scales, zeros]
    product = launch_of(generate, Config(config, _format(blocks)), sizes, sizes["threads"], reached)
    return [_packing(w, levels, words, blocks), product]


def _format(blocks: Blocks) -> Blocks:
    """Without what is given at run time, or has no bearing on the kernel."""
    return blocks._replace(size=0, may_round_rows=False)


def _packing(w: Strided, levels: Strided, words: int, blocks: Blocks) -> Launch:
    """A plain matrix is read as one strip."""
    (depth, columns), (strip, down, across) = levels.shape, w.strides_in(3)
    sizes = {"threads": columns * words, "words": words, "depth": depth}
    sizes |= {"strip": w.shape[2] if len(w.shape) == 3 else columns}
    sizes |= {"strip stride": strip, "down stride": down, "across stride": across}
    config = PackConfig(Type("uint", 8 * w.dtype.itemsize), _format(blocks))
    launch = launch_of(generate_packing, config, sizes, columns * words, [w, levels])
    return launch._replace(packs=(B, columns * words * UINT32.bytes))


def generate_packing(
    target: None, config: PackConfig, arguments: GpuArguments, block: Expr
) -> None:
    (unit, blocks), size, index = config, arguments.size, own_index(arguments, block)
    column, number = arguments.divided(index, "words")
    strip, within = arguments.divided(column, "strip")
    per_unit, word = unit.bits // blocks.bits, constant(0, UINT32)
    for n in range(blocks.per_word):
        place = [minimum(number * blocks.per_word + n, size("depth") - 1), within]
        shift = (place[blocks.packed_axis] % per_unit * blocks.bits).to(UINT32)
        place[blocks.packed_axis] //= per_unit
        offset = place[0] * size("down stride") + place[1] * size("across stride")
        stored = arguments.buffer(0, unit)[strip * size("strip stride") + offset].to(UINT32)
        word |= (stored >> shift & (2**blocks.bits - 1)) << n * blocks.bits
    arguments.buffer(1, UINT32)[index] = word


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    product_of = functools.partial(_Dequantized, config, arguments)
    config.matmul.schedule.emit(config.matmul.product, product_of, arguments, block)


class _Dequantized(matmul.Matmul):
    def __init__(self, config: Config, arguments: GpuArguments, batch: Expr) -> None:
        super().__init__(config.matmul, arguments, batch)
        self._blocks = config.blocks

    def line(self, operand: int, index: Expr) -> Line:
        if operand == A:
            return super().line(operand, index)
        lanes = self.config.accessors[B].lanes
        count = min(lanes, self._blocks.per_word)
        return lambda k: joined(
            [w for n in range(0, lanes, count) for w in self._weights(index, k + n, count)]
        )

    def _weights(self, column: Expr, k: Expr, count: int) -> list[Expr]:
        """Of one word, whose levels have one scale and one zero point."""
        bits, per_word = self._blocks.bits, self._blocks.per_word
        start = self.matrix.moved("columns", column)
        word = self.arguments.buffer(B, UINT32)[(start.offset(B) + k) // per_word]
        word >>= (k % per_word * bits).to(UINT32)
        position = start.moved("block", self.arguments.divided(k, "block")[0])
        scale, zero = (self.accessors[n].load(position).to(FLOAT32) for n in (SCALES, ZEROS))
        sign = 2 ** (bits - 1) if self._blocks.is_signed else 0
        fields = [(word >> n * bits & (2**bits - 1)).to(INT32) for n in range(count)]
        return [(((field ^ sign) - sign).to(FLOAT32) - zero) * scale for field in fields]
