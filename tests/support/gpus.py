"""Running kernels on any GPU device."""

import collections
import contextlib
import functools
from unittest import mock

import numpy as np

import strida as sd
from strida.backends.gpu.kernels.gemm import few_rows, tile
from strida.backends.gpu.target import GpuTarget
from strida.core.spec import Strided, spanned_bytes
from strida.runtime.program import Program
from tests.support.effort import draws
from tests.support.graphs import run_compiled, traced

LARGE_GPU = GpuTarget(multiprocessors=132)
TILES = {"small": tile.SMALL, "large": tile.LARGE, "tall": tile.TALL}


def on_tile(name, count, monkeypatch):
    """Have all products take this tile, and return seeds of its own."""
    monkeypatch.setattr(tile.Tile, "of", lambda *sizes: TILES[name])
    monkeypatch.setattr(few_rows, "MOST_ROWS", 0)
    return draws(count, first=100 * list(TILES).index(name))


@functools.cache  # PoCL loads its whole library again for each new context.
def guarded_if_possible(gpu):
    if "Portable Computing Language" not in gpu.description:
        return gpu
    from tests.support.pocl import GuardedOpenCl  # A machine with CUDA may lack pyopencl.

    return GuardedOpenCl(gpu.name, gpu.hardware)


@contextlib.contextmanager
def watching_kernels(gpu):
    """The modules of the kernels that programs load, such as "gemm.matmul", and their configs."""
    kernel_for, seen = gpu.kernel_for, collections.defaultdict(list)

    def noting(launch):
        seen[launch.generator.__module__.partition("kernels.")[2]].append(launch.config)
        return kernel_for(launch)

    with mock.patch.object(gpu, "kernel_for", noting):
        yield seen


def run_on(gpu, problem):
    """The whole memory of each output goes there and back, so that stray writes show."""
    launches = gpu.plan(problem.operator, *problem.strided(), problem.attributes)
    workspace = np.empty(launches[0].workspace_bytes + 1, np.uint8)
    arrays = tuple(map(gpu.from_host, (*problem.inputs, *problem.outputs, workspace)))
    gpu.load(Program.of_launches(launches, [array.strided for array in arrays]))(arrays)
    for output, array in zip(problem.outputs, arrays[len(problem.inputs) :], strict=False):
        gpu.download(
            array.memory, array.offset + Strided.of(output).span()[0], spanned_bytes(output)
        )


def merged(results, which):
    """For each type, an array that has the elements of result n where `which` is n.

    A GPU's compiler spends most of its time on its own headers, so few kernels make quick tests.
    `results` should be lazy: each is then recorded beside its reader, and fuses with it.
    """
    by_type = {}
    for n, result in enumerate(results):
        by_type[result.dtype] = sd.where(which == n, result, by_type.get(result.dtype, result))
    return list(by_type.values())


def run_merged(f, *vectors, device):
    """The elementwise results that `f` yields, computed by a few kernels."""
    types = [output.dtype for output in traced(lambda *xs: list(f(*xs)), *vectors).outputs]
    which = np.indices((len(types), len(vectors[0])), np.int32)[0]
    rows = [np.tile(vector, (len(types), 1)) for vector in vectors]
    tables = run_compiled(lambda which, *xs: merged(f(*xs), which), which, *rows, device=device)
    by_type = {table.dtype: table for table in tables}
    return [by_type[dtype][n] for n, dtype in enumerate(types)]
