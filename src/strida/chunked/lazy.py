"""Jobs as lazy Dask arrays. Dask is imported only when one of its arrays has been passed."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from strida.chunked.jobs import Box, Job, Span, key_of, shape_of
from strida.core.dtypes import Array
from strida.core.errors import ShapeError
from strida.core.masks import refuse_masked
from strida.core.rounding import ceil_div
from strida.core.spec import Shape, Spec

if TYPE_CHECKING:
    import dask.array as da

# A task's name in a Dask graph: its layer, and then its coordinates.
TaskKey = tuple[str | int, ...]

# For a smaller chunk, sending all of it is quicker than a task that cuts out the halo.
SMALLEST_CHUNK_WITH_HALOS = 4 * 2**20


def is_lazy(value: object) -> bool:
    """Whether it is a Dask array. Other collections, such as xarray's, have no `numblocks`."""
    return hasattr(type(value), "__dask_graph__") and hasattr(type(value), "numblocks")


def spec_of(x: "da.Array") -> Spec:
    refuse_masked(x)
    if any(map(math.isnan, x.shape)):
        raise ShapeError(
            "the Dask array's chunk sizes are unknown; call compute_chunk_sizes() on it"
        )
    return Spec(tuple(map(int, x.shape)), x.dtype.newbyteorder("="))


def run_lazily(job: Job, inputs: Sequence[object], lead: "da.Array") -> list["da.Array"]:
    """The job's results as Dask arrays.

    Their chunks follow those of `lead`, a Dask array in the shape of x or of dy.
    """
    import dask.array as da
    from dask.base import tokenize

    arrays = list(map(da.asarray, inputs))
    spans = [_result_spans(job, axis, lead) for axis in range(lead.ndim)]
    chunks, token = tuple(map(shape_of, spans)), tokenize(job, spans, *arrays)
    if not math.prod(job.shape):
        return [da.empty(shape, dtype=dtype, chunks=chunks) for shape, dtype in job.results]
    reads = [[job.reads(axis, span) for span in each] for axis, each in enumerate(spans)]
    blocks = [
        _regrouped(x, [[read[n] for read in axis] for axis in reads]) for n, x in enumerate(arrays)
    ]
    metas = [np.empty((0,) * len(shape), dtype) for shape, dtype in job.results]
    compute = functools.partial(_block, job, spans)
    together = da.map_blocks(compute, *blocks, chunks=chunks, meta=metas[0], name=f"pool-{token}")
    if len(metas) == 1:
        return [together]
    return [together.map_blocks(operator.itemgetter(n), meta=meta) for n, meta in enumerate(metas)]


def _block(
    job: Job, spans: Sequence[Box], *blocks: Array, block_id: Shape = ()
) -> Array | tuple[Array, ...]:
    refuse_masked(blocks)  # A Dask array need not know that its chunks are masked.
    results = job.compute(tuple(each[n] for each, n in zip(spans, block_id, strict=True)), *blocks)
    return results[0] if len(results) == 1 else results


def _result_spans(job: Job, axis: int, lead: "da.Array") -> tuple[Span, ...]:
    """The results' chunks along an axis.

    A window belongs to the chunk in which it would start if there were no padding.
    """
    size, step = job.shape[axis], job.windows[axis].stride
    edges = list(itertools.accumulate(lead.chunks[axis][:-1]))
    if lead.shape == job.geometry.input_shape:
        edges = [ceil_div(edge, job.step(axis)) for edge in edges]
    else:  # From dy to dx.
        edges = [edge * step for edge in edges]
    return tuple(
        itertools.pairwise([0, *sorted({edge for edge in edges if 0 < edge < size}), size])
    )


class _Part(NamedTuple):
    """Along one axis, what a block takes of one chunk."""

    chunk: int
    taken: slice  # Within the chunk.
    placed: slice  # Within the block.
    is_whole: bool


def _parts(span: Span, edges: list[int]) -> list[_Part]:
    parts = []
    for n in range(bisect.bisect_right(edges, span[0]) - 1, bisect.bisect_left(edges, span[1])):
        chunk, common = (
            (edges[n], edges[n + 1]),
            (max(edges[n], span[0]), min(edges[n + 1], span[1])),
        )
        if common[0] < common[1]:
            taken, placed = key_of((common, common), (chunk, span))
            parts.append(_Part(n, taken, placed, common == chunk))
    return parts


def _regrouped(x: "da.Array", spans: Sequence[Sequence[Span]]) -> "da.Array":
    """An array whose blocks are these spans of x, which may overlap or leave gaps."""
    import dask.array as da
    from dask.base import tokenize
    from dask.highlevelgraph import HighLevelGraph

    edges = [[0, *itertools.accumulate(chunks)] for chunks in x.chunks]
    pairs = list(zip(spans, edges, strict=True))
    if all(list(wanted) == list(itertools.pairwise(own)) for wanted, own in pairs):
        return x
    name = f"overlap-{tokenize(x, spans)}"
    parts = [[_parts(span, own) for span in wanted] for wanted, own in pairs]
    cuts_halos = math.prod(x.chunksize) * x.dtype.itemsize >= SMALLEST_CHUNK_WITH_HALOS
    tasks: dict[TaskKey, tuple[object, ...]] = {}
    for place in itertools.product(*map(range, map(len, spans))):
        axes = [along[n] for along, n in zip(parts, place, strict=True)]
        keys = list(itertools.product([x.name], *([part.chunk for part in axis] for axis in axes)))
        if cuts_halos:
            keys = _add_halos(tasks, f"halo-{name}", place, keys, axes)
        tasks[name, *place] = (functools.partial(_assembled, axes, cuts_halos), *keys)
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=[x])
    return da.Array(graph, name, tuple(shape_of(tuple(each)) for each in spans), meta=x._meta)


def _add_halos(
    tasks: dict[TaskKey, tuple[object, ...]],
    name: str,
    place: Shape,
    chunks: list[TaskKey],
    axes: list[list[_Part]],
) -> list[TaskKey]:
    """Add tasks that cut each halo out on the worker that has its chunk, so only it is sent.

    Returns the keys of the block's parts.
    """
    keys = []
    for number, (chunk, parts) in enumerate(zip(chunks, itertools.product(*axes), strict=True)):
        if all(part.is_whole for part in parts):
            keys.append(chunk)
        else:
            keys.append((name, *place, number))
            tasks[keys[-1]] = (functools.partial(_cut, tuple(part.taken for part in parts)), chunk)
    return keys


def _cut(key: tuple[slice, ...], block: Array) -> Array:
    """Slice a chunk. A small part is copied, or it would keep the whole chunk in memory."""
    part = block[key]
    return part.copy() if 2 * part.size < block.size else part


def _assembled(axes: list[list[_Part]], are_cut: bool, *pieces: Array) -> Array:
    refuse_masked(pieces)
    every = list(itertools.product(*axes))
    if not are_cut:
        pieces = tuple(
            x[tuple(part.taken for part in parts)] for x, parts in zip(pieces, every, strict=True)
        )
    if len(pieces) == 1:
        return pieces[0]
    block = np.empty_like(max(pieces, key=np.size), shape=[axis[-1].placed.stop for axis in axes])
    for piece, parts in zip(pieces, every, strict=True):
        block[tuple(part.placed for part in parts)] = piece
    return block
