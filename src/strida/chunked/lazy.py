"""Jobs as lazy Dask arrays. Dask is imported only when one of its arrays has been passed."""

import bisect
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from strida.chunked.jobs import Box, Job, Span, key_of, shape_of
from strida.core.dtypes import Array
from strida.core.errors import ShapeError
from strida.core.spec import Spec
from strida.core.window import ceil_div


def is_lazy(value: Any) -> bool:
    """Other collections, such as xarray's, have a graph too, but no blocks."""
    return hasattr(type(value), "__dask_graph__") and hasattr(type(value), "numblocks")


def spec_of(x: Any) -> Spec:
    if any(map(math.isnan, x.shape)):
        raise ShapeError(
            "the Dask array's chunk sizes are unknown; call compute_chunk_sizes() on it"
        )
    return Spec(tuple(map(int, x.shape)), x.dtype.newbyteorder("="))


def run_lazily(job: Job, inputs: Sequence[Any], lead: Any) -> list[Any]:
    """The results' chunks follow those of `lead`, a Dask array in the shape of x or of dy."""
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


def _block(job: Job, spans: Sequence[Box], *blocks: Array, block_id: Any = None) -> Any:
    results = job.compute(tuple(each[n] for each, n in zip(spans, block_id, strict=True)), *blocks)
    return results[0] if len(results) == 1 else results


def _result_spans(job: Job, axis: int, lead: Any) -> tuple[Span, ...]:
    """A window goes with the chunk in which it would start without padding."""
    size, step = job.shape[axis], job.windows[axis].stride
    edges = list(itertools.accumulate(lead.chunks[axis][:-1]))
    if lead.shape == job.geometry.input_shape:
        edges = [ceil_div(edge, job.step(axis)) for edge in edges]
    else:  # From dy to dx.
        edges = [edge * step for edge in edges]
    return tuple(
        itertools.pairwise([0, *sorted({edge for edge in edges if 0 < edge < size}), size])
    )


def _regrouped(x: Any, spans: Sequence[Sequence[Span]]) -> Any:
    """An array whose blocks are these spans of x, which may overlap or leave gaps."""
    import dask.array as da
    from dask.base import tokenize
    from dask.highlevelgraph import HighLevelGraph

    edges = [[0, *itertools.accumulate(chunks)] for chunks in x.chunks]
    if all(
        list(own) == list(itertools.pairwise(each)) for own, each in zip(spans, edges, strict=True)
    ):
        return x
    name = f"overlap-{tokenize(x, spans)}"
    tasks: dict[Any, Any] = {}

    def piece(parts: Sequence[tuple[int, Span]]) -> Any:
        """A rim is cut out where its chunk lies, so that only the rim travels."""
        numbers, box = zip(*parts, strict=True)
        chunk = tuple((each[n], each[n + 1]) for each, n in zip(edges, numbers, strict=True))
        if box == chunk:
            return (x.name, *numbers)
        key = (f"rim-{name}", *itertools.chain(*box))
        tasks[key] = (functools.partial(_cut, key_of(box, chunk)), (x.name, *numbers))
        return key

    axes = [
        [(span, _parts(span, each)) for span in own] for own, each in zip(spans, edges, strict=True)
    ]
    for place in itertools.product(*(range(len(axis)) for axis in axes)):
        box, by_axis = zip(*(axis[n] for axis, n in zip(axes, place, strict=True)), strict=True)
        pieces = list(itertools.product(*by_axis))
        keys = [key_of(tuple(span for _, span in parts), box) for parts in pieces]
        tasks[name, *place] = (
            functools.partial(_assembled, shape_of(box), keys),
            *map(piece, pieces),
        )
    graph = HighLevelGraph.from_collections(name, tasks, dependencies=[x])
    return da.Array(graph, name, tuple(shape_of(tuple(each)) for each in spans), meta=x._meta)


def _parts(span: Span, edges: list[int]) -> list[tuple[int, Span]]:
    """The chunks that a span reaches, each with its part of it."""
    numbers = range(bisect.bisect_right(edges, span[0]) - 1, bisect.bisect_left(edges, span[1]))
    parts = [(n, (max(edges[n], span[0]), min(edges[n + 1], span[1]))) for n in numbers]
    return [(n, (start, stop)) for n, (start, stop) in parts if start < stop]


def _cut(key: tuple[slice, ...], block: Array) -> Array:
    """A small part is copied, or it would keep its whole chunk in memory."""
    part = block[key]
    return part.copy() if 2 * part.size < block.size else part


def _assembled(shape: tuple[int, ...], keys: Sequence[tuple[slice, ...]], *pieces: Array) -> Array:
    if len(pieces) == 1:
        return pieces[0]
    block = np.empty_like(max(pieces, key=np.size), shape=shape)
    for key, part in zip(keys, pieces, strict=True):
        block[key] = part
    return block
