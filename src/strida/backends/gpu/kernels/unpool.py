"""The kernels of `max_unpool` and its gradient.

Where indices repeat, the last one wins. So there are three launches: one clears the result, one
finds for each of its elements the last position that names it, and one moves the winners.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import own_index
from strida.backends.gpu.target import GpuTarget
from strida.core.errors import DeviceError
from strida.core.layout import pooled_axes
from strida.core.spec import Spec, Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import finish, when
from strida.kernel.lang.types import INT32, INT64, UINT64, Type
from strida.kernel.lang.values import Expr
from strida.kernel.lib.axes import Axis, Position, describe
from strida.ops.pooling.unpool import Unpooling

# The buffers. SMALL has the shape of the indices, and LARGE is the unpooled array.
SMALL, INDICES, LARGE, WINNERS = range(4)
NOBODY = -1


class Config(NamedTuple):
    value: Type  # Values are only moved, so their width is all that matters.
    indices: Type
    ranks: tuple[int, ...]  # Of the planes, of the positions in the indices, and of the elements.
    is_backward: bool


def plan(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], unpooling: Unpooling
) -> list[Launch]:
    return _launches([*inputs, *outputs], unpooling, is_backward=False)


def plan_gradient(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], unpooling: Unpooling
) -> list[Launch]:
    launches = _launches([*inputs, *outputs][::-1], unpooling, is_backward=True)
    buffers = tuple((n, 0) for n in (LARGE, INDICES, SMALL, WINNERS))
    return [launch._replace(buffers=buffers) for launch in launches]


def _launches(arrays: list[Strided], unpooling: Unpooling, is_backward: bool) -> list[Launch]:
    small, indices, large = arrays
    pooled, order = pooled_axes(small.shape, unpooling.layout), large.memory_order()
    arrays = [*arrays, winners := Strided.dense(Spec(large.shape, np.dtype("int32")), order)]

    def axes(numbers: Sequence[int], like: Strided, moving: Sequence[int]) -> list[Axis]:
        return [
            Axis(
                like.shape[axis],
                tuple(x.strides[axis] * (n in moving) for n, x in enumerate(arrays)),
            )
            for axis in numbers
        ]

    groups = {
        "plane": axes([axis for axis in order if axis not in pooled], small, range(4)),
        "position": axes(pooled, small, (SMALL, INDICES)),
        "element": axes(pooled, large, (LARGE, WINNERS)),
    }
    sizes = {f"{name}s": math.prod(axis.size for axis in each) for name, each in groups.items()}
    if sizes["positions"] > INT32.highest:
        raise DeviceError(f"on a GPU a plane may have at most {INT32.highest} indices")
    ranks = tuple(describe(sizes, name, each, len(arrays)) for name, each in groups.items())
    config = Config(
        Type("uint", small.dtype.itemsize * 8), Type.of(indices.dtype), ranks, is_backward
    )
    steps = ((_clear, large), (_claim, small), (_move, small))
    return [
        launch_of(step, config, sizes | {"threads": x.spec.size}, x.spec.size, arrays)._replace(
            workspace_bytes=winners.spec.nbytes + 1
        )
        for step, x in steps
    ]


def _clear(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    plane, element = arguments.divided(own_index(arguments, block), "elements")
    position = Position(arguments).unravelled("plane", config.ranks[0], plane)
    position = position.unravelled("element", config.ranks[2], element)
    arguments.buffer(WINNERS, INT32)[position.offset(WINNERS)] = NOBODY
    if not config.is_backward:
        arguments.buffer(LARGE, config.value)[position.offset(LARGE)] = 0


def _located(config: Config, arguments: GpuArguments, block: Expr) -> tuple[Position, Expr, Expr]:
    """A thread's place in all the arrays, its position in its plane, and if its index is valid."""
    plane, own = arguments.divided(own_index(arguments, block), "positions")
    position = Position(arguments).unravelled("plane", config.ranks[0], plane)
    position = position.unravelled("position", config.ranks[1], own)
    index = arguments.buffer(INDICES, config.indices)[position.offset(INDICES)].to(INT64)
    is_inside = index.to(UINT64) < arguments.size("elements").to(UINT64)
    with when(~is_inside & (index != -1 if config.indices.kind == "int" else True)):
        arguments.report_fault()
    return (
        position.unravelled("element", config.ranks[2], index.to(own.type)),
        own.to(INT32),
        is_inside,
    )


def _claim(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    position, own, has_element = _located(config, arguments, block)
    with when(has_element):
        (arguments.buffer(WINNERS, INT32) + position.offset(WINNERS)).atomic_max(own)


def _move(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    position, own, has_element = _located(config, arguments, block)
    small, large = (arguments.buffer(n, config.value) + position.offset(n) for n in (SMALL, LARGE))
    with when(has_element), when(arguments.buffer(WINNERS, INT32)[position.offset(WINNERS)] == own):
        source, destination = (large, small) if config.is_backward else (small, large)
        destination.store(source.load())
        finish()
    if config.is_backward:
        small.store(0)
