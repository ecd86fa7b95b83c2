"""The kernels of `gather`, of its gradient `scatter_add`, and of `scatter`.

They pair each element of a *list* with the element of a *table* that the indices pick.
"""

from collections.abc import Sequence
from typing import NamedTuple

from strida.backends.cpu.codegen.target import Target
from strida.backends.cpu.codegen.vectors import Lanes
from strida.backends.cpu.loops.streams import DENSE, Spot, Stream, walk_of
from strida.core.spec import Strided
from strida.kernel.lang.calling import OUT_OF_RANGE, Arguments, Launch
from strida.kernel.lang.control import finish, loop, when
from strida.kernel.lang.types import Type
from strida.kernel.lang.values import Expr, as_expr
from strida.kernel.lib.axes import (
    Axis,
    Cut,
    Position,
    axes_of,
    describe,
    each_position,
    stride_names,
    take_piece,
    volume,
)
from strida.kernel.lib.indices import in_list_shape, moved_type, table_sizes, wrapped
from strida.ops.attributes import GatherKey, IndexedAxes, ScatterKey

CHUNK_ELEMENTS = 2**14


class Config(NamedTuple):
    """The arrays are the source, the indices and the result."""

    element_types: tuple[Type, ...]
    walks: tuple[str, ...]
    axes: int
    lanes: int  # More than one only if the indices stay the same along the inner axis.
    scatters: bool
    adds: bool


def plan(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: GatherKey
) -> list[Launch]:
    (table, *indices), (listed,), key = inputs, outputs, attributes.key
    spread, laid = in_list_shape(table, indices, key)
    return [_launch(target, [spread, *laid, listed], listed, table, key, "gather")]


def plan_scatter_add(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: ScatterKey
) -> list[Launch]:
    """Plan `scatter_add`, which adds to what the result holds. One chunk keeps the order fixed."""
    (values, *indices), (table,), key = inputs, outputs, attributes.key
    spread, laid = in_list_shape(table, indices, key)
    return [_launch(target, [values, *laid, spread], spread, table, key, "scatter_add")]


def plan_scatter(
    target: Target, inputs: Sequence[Strided], outputs: Sequence[Strided], attributes: GatherKey
) -> list[Launch]:
    """The result already holds x. The indices are taken in order, so the last one wins."""
    (_, values, *indices), (table,), key = inputs, outputs, attributes.key
    spread, laid = in_list_shape(table, indices, key)
    launch = _launch(target, [values, *laid, spread], spread, table, key, "scatter")
    return [launch._replace(buffers=tuple((n + 1, 0) for n in range(len(inputs))))]


def _launch(
    target: Target,
    arrays: list[Strided],
    listed: Strided,
    table: Strided,
    key: IndexedAxes,
    op: str,
) -> Launch:
    scatters, adds = op != "gather", op == "scatter_add"
    outer = axes_of(
        listed.shape, arrays, range(len(listed.shape)) if scatters else listed.memory_order()
    )
    inner = outer.pop() if outer else Axis(1, (1,) * len(arrays))
    budget = volume(outer) * inner.size if scatters else CHUNK_ELEMENTS
    columns = Cut.evenly(inner.size, budget)
    rows = Cut.evenly(volume(outer), budget // columns.piece)
    sizes = columns.sizes("inner") | rows.sizes("outer")
    sizes.update(zip(stride_names("inner", len(arrays)), inner.strides, strict=True))
    sizes |= table_sizes(table, key)
    walks = tuple(walk_of(1, step) for step in inner.strides)
    value = moved_type(table, adds)
    is_row = walks[0] == walks[-1] == DENSE and not any(inner.strides[1:-1])
    config = Config(
        (value, *(Type.of(index.dtype) for index in arrays[1:-1]), value),
        walks,
        describe(sizes, "outer", outer, len(arrays)),
        target.vector_bits // value.bits if is_row else 1,
        scatters,
        adds,
    )
    return Launch(generate, config, sizes, columns.pieces * rows.pieces)


def generate(target: Target, config: Config, arguments: Arguments, chunk: Expr) -> None:
    source, *indices, result = (
        Stream(target, arguments, n, element_type, walk)
        for n, (element_type, walk) in enumerate(
            zip(config.element_types, config.walks, strict=True)
        )
    )
    table = result if config.scatters else source
    origin = table.origin

    def move(spot: Spot, picked: Expr) -> None:
        table.origin = origin + picked
        value = source.load(spot)
        result.store(spot, result.load(spot) + value if config.adds else value)

    first, stop, rest = take_piece(arguments, "inner", chunk)
    first_row, stop_row, _ = take_piece(arguments, "outer", rest)
    with each_position(Position(arguments), "outer", config.axes, first_row, stop_row) as (row, _):
        if config.lanes == 1:
            with loop(first, stop) as column:
                move(Spot(row, column), _picked(arguments, indices, Spot(row, column)))
        else:
            picked, whole = (
                _picked(arguments, indices, Spot(row)),
                stop - (stop - first) % config.lanes,
            )
            with loop(first, whole, config.lanes) as column:
                move(Spot(row, column, Lanes(config.lanes)), picked)
            with when(whole < stop):
                move(Spot(row, whole, Lanes(config.lanes, 0, stop - whole)), picked)


def _picked(arguments: Arguments, indices: Sequence[Stream], spot: Spot) -> Expr:
    """The offset in the table that the indices give."""
    offset = as_expr(0)
    for n, stream in enumerate(indices):
        index, is_outside = wrapped(stream.load(spot), arguments.size(f"table extent {n}"))
        with when(is_outside, likely=False):
            finish(OUT_OF_RANGE)
        offset += index * arguments.size(f"table stride {n}")
    return offset
