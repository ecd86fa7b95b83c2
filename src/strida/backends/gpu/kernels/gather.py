"""The kernels of `gather`, of its gradient `scatter_add`, and of `scatter`.

To write without atomics, a thread goes through all the indices in order. So a scatter has as many
threads as each index picks elements, and is slow where that is few.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.gpu.codegen.calling import GpuArguments, launch_of
from strida.backends.gpu.kernels.accessors import Accessor, AccessorConfig, lanes_for, own_index
from strida.backends.gpu.target import GpuTarget
from strida.core.spec import Strided
from strida.kernel.lang.calling import Launch
from strida.kernel.lang.control import finish, loop, when
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, constant
from strida.kernel.lib.axes import Axis, Position, axes_of, describe, stride_names, volume
from strida.kernel.lib.indices import in_list_shape, moved_type, table_sizes, wrapped
from strida.ops.attributes import GatherKey, IndexedAxes, ScatterKey


class Config(NamedTuple):
    """The arrays are the source, the indices and the result."""

    accessors: tuple[AccessorConfig, ...]
    parallel_axes: int
    serial_axes: int
    scatters: bool
    adds: bool


def plan(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: GatherKey
) -> list[Launch]:
    (table, *indices), (listed,), key = inputs, outputs, attributes.key
    spread, laid = in_list_shape(table, indices, key)
    return [_launch([spread, *laid, listed], table, key, "gather")]


def plan_scatter_add(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: ScatterKey
) -> list[Launch]:
    (values, *indices), (table,), key = inputs, outputs, attributes.key
    spread, laid = in_list_shape(table, indices, key)
    return [_launch([values, *laid, spread], table, key, "scatter_add")]


def plan_scatter(
    target: GpuTarget, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: GatherKey
) -> list[Launch]:
    """The result already holds x. The indices are taken in order, so the last one wins."""
    (_, values, *indices), (table,), key = inputs, outputs, attributes.key
    spread, laid = in_list_shape(table, indices, key)
    launch = _launch([values, *laid, spread], table, key, "scatter")
    return [launch._replace(buffers=tuple((n + 1, 0) for n in range(len(inputs))))]


def _launch(arrays: list[Strided], table: Strided, key: IndexedAxes, op: str) -> Launch:
    scatters, adds = op != "gather", op == "scatter_add"
    shape, count = arrays[-1].shape, len(arrays)
    axes = axes_of(shape, arrays, range(len(shape)) if scatters else arrays[-1].memory_order())
    serial = [axis for axis in axes if not axis.strides[-1]]
    *outer, inner = [axis for axis in axes if axis.strides[-1]] or [Axis(1, (0,) * count)]
    lanes = 1 if any(inner.strides[1:-1]) else lanes_for(inner.size, table.dtype.itemsize)
    parallel = [*outer, Axis(inner.size // lanes, tuple(step * lanes for step in inner.strides))]
    sizes = {"threads": volume(parallel), "iterations": volume(serial)}
    sizes.update(zip(stride_names("lane", count), inner.strides, strict=True))
    sizes |= table_sizes(table, key)
    value, picked = moved_type(table, adds), list(itertools.compress(table.strides, key))
    accessors = [
        AccessorConfig.of(
            Type.of(x.dtype) if 0 < n < count - 1 else value,
            lanes,
            inner.strides[n],
            [*picked, *(axis.strides[n] for axis in (*outer, *serial))],
        )
        for n, x in enumerate(arrays)
    ]
    ranks = describe(sizes, "parallel", parallel, count), describe(sizes, "serial", serial, count)
    config = Config(tuple(accessors), *ranks, scatters, adds)
    return launch_of(generate, config, sizes, volume(parallel), [*arrays, table])


def generate(target: None, config: Config, arguments: GpuArguments, block: Expr) -> None:
    source, *indices, result = (
        Accessor(arguments, n, each) for n, each in enumerate(config.accessors)
    )
    own = Position(arguments).unravelled(
        "parallel", config.parallel_axes, own_index(arguments, block)
    )
    if not config.scatters:
        result.store(own, source.load(own, _picked(arguments, indices, own)))
        return
    with loop(0, arguments.size("iterations")) as iteration:
        position = own.unravelled("serial", config.serial_axes, iteration)
        picked = _picked(arguments, indices, position)
        held = result.load(position, picked) if config.adds else None
        value = source.load(position)
        result.store(position, value if held is None else held + value, picked)


def _picked(arguments: GpuArguments, indices: Sequence[Accessor], position: Position) -> Expr:
    """The offset in the table that the indices give."""
    offset = constant(0)
    for n, accessor in enumerate(indices):
        index, is_outside = wrapped(accessor.load(position), arguments.size(f"table extent {n}"))
        with when(is_outside):
            arguments.report_fault()
            finish()
        offset += index.to(offset.type) * arguments.size(f"table stride {n}")
    return offset
