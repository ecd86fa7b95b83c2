"""The kernel of `max_unpool`. A chunk zeroes some planes of the result, then scatters into them."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from strida.backends.cpu.codegen import vectors
from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.core.layout import pooled_axes
from strida.core.rounding import ceil_div
from strida.core.spec import Strided
from strida.kernel.lang.calling import OUT_OF_RANGE, Arguments, Launch
from strida.kernel.lang.control import finish, loop, otherwise, when
from strida.kernel.lang.memory import Pointer
from strida.kernel.lang.types import INT64, UINT64, Type
from strida.kernel.lang.values import Expr, constant, minimum
from strida.ops.pooling.unpool import Unpooling

CHUNK_BYTES = 128 * 2**10
ARRAYS = ("y", "indices", "result")


class Config(NamedTuple):
    value: Type  # Values are only moved, so their width is all that matters.
    indices: Type
    loops: int  # Inside the one over blocks.
    # The number of pooled axes that an index is split into: 1 where a plane has a single stride.
    plane_axes: int


class _Loop(NamedTuple):
    size: int
    strides: tuple[int, ...]  # For each array; the result's is zero along a pooled axis.


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], unpooling: Unpooling
) -> list[Launch]:
    (y, indices), (result,) = inputs, outputs
    pooled = pooled_axes(y.shape, unpooling.layout)
    blocks, inner = _loops(y, indices, result, pooled)
    block_length = math.prod(result.shape) // max(blocks.size, 1)
    per_chunk = ceil_div(CHUNK_BYTES, max(block_length * result.dtype.itemsize, 1))
    plane = _plane(result, pooled)
    sizes = {"per chunk": per_chunk, "block length": block_length}
    sizes["elements"] = math.prod(size for size, _ in plane)
    for number, (size, strides) in enumerate([blocks, *inner]):
        sizes[f"size {number}"] = size
        sizes |= {f"{name} stride {number}": s for name, s in zip(ARRAYS, strides, strict=True)}
    for number, (size, stride) in enumerate(plane):
        sizes |= {f"plane size {number}": max(size, 1), f"plane stride {number}": stride}
    config = Config(
        Type("uint", y.dtype.itemsize * 8), Type.of(indices.dtype), len(inner), len(plane)
    )
    return [Launch(generate, config, sizes, ceil_div(blocks.size, per_chunk))]


def _loops(
    y: Strided, indices: Strided, result: Strided, pooled: tuple[int, ...]
) -> tuple[_Loop, list[_Loop]]:
    """The loop over contiguous blocks of the result, and the loops inside one block."""

    def along(axis: int) -> _Loop:
        step = 0 if axis in pooled else result.strides[axis]
        return _Loop(y.shape[axis], (y.strides[axis], indices.strides[axis], step))

    order = [axis for axis in result.memory_order() if axis in pooled or y.shape[axis] != 1]
    blocks = _Loop(1, (0, 0, 0))
    while order[0] not in pooled:
        following = along(order[0])
        spans = tuple(stride * following.size for stride in following.strides)
        if blocks.size > 1 and blocks.strides != spans:
            break
        blocks = _Loop(blocks.size * following.size, following.strides)
        del order[0]
    # Pooled axes are nested in the order of the shape, so that the last of equal indices wins.
    written = iter(pooled)
    return blocks, [along(next(written) if axis in pooled else axis) for axis in order]


def _plane(result: Strided, pooled: tuple[int, ...]) -> list[tuple[int, int]]:
    """The size and stride of each part of an index, the fastest first."""
    parts: list[tuple[int, int]] = []
    for axis in reversed(pooled):
        size, stride = result.shape[axis], result.strides[axis]
        if parts and stride == math.prod(parts[-1]):
            parts[-1] = (parts[-1][0] * size, parts[-1][1])
        else:
            parts.append((size, stride))
    return parts


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    size = arguments.size
    pointers = [
        arguments.buffer(n, type)
        for n, type in enumerate([config.value, config.indices, config.value])
    ]
    first = chunk * size("per chunk")
    stop = minimum(first + size("per chunk"), size("size 0"))
    _zero(target, pointers[2] + first * size("block length"), (stop - first) * size("block length"))
    with ExitStack() as loops:
        for number in range(config.loops + 1):
            iteration = loops.enter_context(
                loop(0, size(f"size {number}")) if number else loop(first, stop)
            )
            for n, name in enumerate(ARRAYS):
                pointers[n] += iteration * size(f"{name} stride {number}")
        y, indices, plane = pointers
        index = indices.load().to(INT64)
        with when(index.to(UINT64) < size("elements").to(UINT64), likely=True):
            plane[_offset(config, arguments, index)] = y.load()
        with otherwise(), when(index != -1 if config.indices.kind == "int" else True):
            finish(OUT_OF_RANGE)


def _offset(config: Config, arguments: Arguments, index: Expr) -> Expr:
    offset = constant(0)
    for number in range(config.plane_axes - 1):
        size = arguments.size(f"plane size {number}")
        offset += index % size * arguments.size(f"plane stride {number}")
        index //= size
    return offset + index * arguments.size(f"plane stride {config.plane_axes - 1}")


def _zero(target: Target, start: Pointer, length: Expr) -> None:
    lanes = target.vector_bits // start.element_type.bits
    zeros, whole = constant(0, start.element_type.vector(lanes)), length // lanes * lanes
    with loop(0, whole, lanes) as offset:
        (start + offset).store(zeros)
    vectors.store(target, start + whole, constant(1), Lanes(lanes, 0, length - whole), zeros)
