"""Runs a job from stores to stores, in memory that does not grow with them.

A *piece* of the results is computed at once. A *unit* is some pieces that are written together. A
*task* is a run of units, so that there are few tasks however many chunks there are.
"""

import concurrent.futures
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager
from typing import NamedTuple, TypeVar

import numpy as np

from strida.chunked.jobs import Box, Job, key_of, shape_of
from strida.core.dtypes import Array
from strida.core.errors import DeviceError
from strida.core.rounding import ceil_div
from strida.core.spec import Shape
from strida.tensor.devices import CPU
from strida.volumes.helpers import helped_by, shared_map
from strida.volumes.stores import Store, from_extra

MOST_TASKS, FEWEST_UNITS = 1024, 32
PIECE_BYTES = 4 * 2**20  # Of input. Twice as many, if that leaves enough units for all threads.
SMALLEST_LONE_CHUNK_BYTES = 2**20  # Joining larger ones into a piece would only copy them.
UNIT_BYTES = 4 * 2**20  # Of results.
# Where windows overlap, a piece also decodes the chunks around it, so it takes up to this much.
OVERLAPPING_PIECE_BYTES, WINDOWS_PER_PIECE = 64 * 2**20, 4
LARGEST_OWN_UNIT_BYTES, UNITS_PER_THREAD = 64 * 2**20, 4
CONNECT_SECONDS = 10

T = TypeVar("T")
# Takes a title, a number of tasks, and an iterator that yields as each of them finishes.
Progress = Callable[[str, int, Iterator[None]], None]


class Transfer(NamedTuple):
    """A job between files. A task writes one unit, and computes it piece by piece."""

    job: Job
    sources: Sequence[Store]
    sinks: Sequence[Store]
    piece: Shape
    unit: Shape
    tasks: int

    @classmethod
    def of(cls, job: Job, sources: Sequence[Store], sinks: Sequence[Store]) -> "Transfer":
        def read_bytes(shape: Shape) -> int:
            boxes = job.boxes_read(tuple((0, size) for size in shape))
            return sum(
                math.prod(shape_of(box)) * x.dtype.itemsize
                for box, x in zip(boxes, sources, strict=True)
            )

        source, piece = sources[0], _smallest_piece(job, sources[0])
        unit = _smallest_unit(job, piece, tuple(map(math.lcm, *(x.shards for x in sinks))))
        most = min(max(source.spec.nbytes // FEWEST_UNITS, PIECE_BYTES), 2 * PIECE_BYTES)
        unit = _grown(unit, job.shape, source.order, read_bytes, most)
        elements = min(
            UNIT_BYTES // job.results[0].dtype.itemsize, math.prod(job.shape) // FEWEST_UNITS
        )
        unit = _grown(unit, job.shape, sinks[0].order, math.prod, elements)
        if job.geometry.volume == 1 and job.shape == source.shape:  # A copy needs no second block.
            piece = unit
        elif math.prod(source.chunks) * source.dtype.itemsize < SMALLEST_LONE_CHUNK_BYTES:
            piece = _grown(piece, unit, source.order, read_bytes, most)
        tasks = min(math.prod(map(ceil_div, job.shape, unit)), MOST_TASKS)
        return cls(job, sources, sinks, piece, unit, tasks)

    @property
    def grid(self) -> Shape:
        return tuple(map(ceil_div, self.job.shape, self.unit))

    def units_of(self, task: int) -> Iterator[Box]:
        units = math.prod(self.grid)
        for unit in range(units * task // self.tasks, units * (task + 1) // self.tasks):
            places = zip(
                map(int, np.unravel_index(unit, self.grid)), self.unit, self.job.shape, strict=True
            )
            yield tuple((n * step, min((n + 1) * step, size)) for n, step, size in places)

    def run_task(self, number: int) -> list[int]:
        """Returns a tally for each sink. Doing a task again does no harm."""
        return summed(map(self._run_unit, self.units_of(number)))

    def _run_unit(self, unit: Box) -> list[int]:
        spans = [
            itertools.pairwise([*range(*span, step), span[1]])
            for span, step in zip(unit, self.piece, strict=True)
        ]
        pieces = list(itertools.product(*spans))
        if pieces == [unit]:
            results: Sequence[Array] = self._computed(unit)
        else:
            results = [
                np.empty(shape_of(unit), y.dtype, self.sinks[0].order) for y in self.job.results
            ]
            shared_map(functools.partial(self._place, unit, results), pieces)
        for source in self.sources:
            source.check_stamps()
        return [sink.write(unit, result) for sink, result in zip(self.sinks, results, strict=True)]

    def _computed(self, box: Box) -> tuple[Array, ...]:
        boxes = zip(self.sources, self.job.boxes_read(box), strict=True)
        return self.job.compute(box, *(source.peek(each) for source, each in boxes))

    def _place(self, unit: Box, results: Sequence[Array], piece: Box) -> None:
        for result, block in zip(results, self._computed(piece), strict=True):
            result[key_of(piece, unit)] = block

    @property
    def has_large_units(self) -> bool:
        """Whether they are so few or so large that the threads do better to share each one."""
        pieces = math.prod(map(ceil_div, self.unit, self.piece))
        nbytes = math.prod(self.unit) * self.job.results[0].dtype.itemsize
        is_few = math.prod(self.grid) < UNITS_PER_THREAD * CPU.get_num_threads()
        return pieces >= 2 * CPU.get_num_threads() and (is_few or nbytes > LARGEST_OWN_UNIT_BYTES)


def summed(tallies: Iterable[list[int]]) -> list[int]:
    """For each sink, from those of several writes."""
    return functools.reduce(lambda a, b: list(map(operator.add, a, b)), tallies)


def _smallest_piece(job: Job, source: Store) -> Shape:
    """It starts at the edge of a chunk where it can, so that none is decoded twice."""
    overlapping = [
        n
        for n, windows in enumerate(job.windows)
        if windows.extent > windows.stride or windows.before
    ]
    room = OVERLAPPING_PIECE_BYTES / (math.prod(source.chunks) * source.dtype.itemsize)
    chunks_across = min(max(int(room ** (1 / max(len(overlapping), 1))), 1), WINDOWS_PER_PIECE)
    piece = []
    for axis, (windows, size) in enumerate(zip(job.windows, job.shape, strict=True)):
        elements = math.lcm(source.chunks[axis], windows.stride)
        if axis in overlapping:
            elements = max(source.chunks[axis] * chunks_across, windows.extent * WINDOWS_PER_PIECE)
        piece.append(
            size if axis in job.whole_axes else min(ceil_div(elements, job.step(axis)), size)
        )
    return tuple(piece)


def _smallest_unit(job: Job, piece: Shape, grain: Shape) -> Shape:
    """Whole files of the result, and whole pieces too if that does not take too much memory."""
    axes = list(zip(piece, grain, job.shape, strict=True))
    exact = tuple(min(math.lcm(p, g), size) for p, g, size in axes)
    least = tuple(min(ceil_div(p, g) * g, size) for p, g, size in axes)
    is_small = math.prod(exact) * job.results[0].dtype.itemsize <= LARGEST_OWN_UNIT_BYTES
    return exact if is_small else least


def _grown(box: Shape, whole: Shape, order: str, cost: Callable[[Shape], int], most: int) -> Shape:
    """Doubled while it costs no more than `most`, along the innermost axes first."""
    for axis in range(len(box)) if order == "F" else reversed(range(len(box))):
        while box[axis] < whole[axis]:
            larger = (*box[:axis], min(2 * box[axis], whole[axis]), *box[axis + 1 :])
            if cost(larger) > most:
                return box
            box = larger
    return box


@contextmanager
def workers(scheduler: str | None) -> Iterator[Executor]:
    """This process's threads, or the workers of a Dask scheduler, which must see the same files."""
    if scheduler is None:
        executor = ThreadPoolExecutor(CPU.get_num_threads())
        try:
            yield executor
        finally:
            executor.shutdown(cancel_futures=True)
        return
    try:
        client = from_extra("distributed").Client(
            scheduler, timeout=CONNECT_SECONDS, set_as_default=False
        )
    except (OSError, ValueError) as error:
        raise DeviceError(f"cannot reach the scheduler at {scheduler}: {error}") from None
    with client:
        yield client.get_executor()


def run_transfer(
    executor: Executor, transfer: Transfer, title: str, progress: Progress
) -> list[int]:
    """Returns a tally for each sink."""
    return summed(run_tasks(executor, transfer, transfer.run_task, title, progress))


def run_tasks(
    executor: Executor, transfer: Transfer, task: Callable[[int], T], title: str, progress: Progress
) -> list[T]:
    """After a failure it waits for the threads, so that none writes once the caller has left."""
    results: list[T] = []
    if isinstance(executor, concurrent.futures.ThreadPoolExecutor) and transfer.has_large_units:
        with helped_by(executor):
            progress(title, transfer.tasks, map(results.append, map(task, range(transfer.tasks))))
        return results
    futures = [executor.submit(task, number) for number in range(transfer.tasks)]

    def finishing() -> Iterator[None]:
        for future in as_completed(futures):
            future.result()
            yield

    try:
        progress(title, transfer.tasks, finishing())
        return [future.result() for future in futures]
    finally:
        wait([future for future in futures if not future.cancel()])
