"""Pooling and filters for jobs that run many blocks side by side, each in one thread."""

from collections.abc import Sequence

import numpy as np

from strida import compiler, ops
from strida.backends.cpu.device import CpuDevice
from strida.chunked import jobs, lazy
from strida.core.device import Run
from strida.core.dtypes import Array
from strida.core.memo import memoized
from strida.core.spec import Strided
from strida.ops.attributes import Attributes
from strida.ops.pooling.attributes import Pooling
from strida.tensor.memory import addressable, borrow
from strida.tensor.tensor import as_array

REMEMBERED_CALLS = 256
_ONE_THREAD = CpuDevice(threads=1)


def run_block(operator: str, blocks: Sequence[Array], attributes: Attributes) -> tuple[Array, ...]:
    """Its results are not from the buffer pool, so a worker's memory is free when they are."""
    arrays = [addressable(borrow(block)) for block in blocks]
    run, outputs = _prepared(operator, tuple(map(Strided.of, arrays)), attributes)
    results = [np.ndarray(y.shape, y.dtype, strides=y.byte_strides) for y in outputs]
    run((*arrays, *results))
    return tuple(results)


@memoized(REMEMBERED_CALLS)
def _prepared(
    operator: str, inputs: tuple[Strided, ...], attributes: Attributes
) -> tuple[Run, list[Strided]]:
    specs = ops.get(operator).infer([x.spec for x in inputs], attributes)
    outputs = [Strided.dense(spec, inputs[0].memory_order()) for spec in specs]
    return compiler.compile_kernel(_ONE_THREAD, operator, inputs, outputs, attributes), outputs


def pool_lazily(operator: str, inputs: Sequence[object], pooling: Pooling) -> object:
    """For inputs of which some are Dask arrays."""
    arrays = [x if lazy.is_lazy(x) else as_array(x) for x in inputs]
    job = jobs.pooling_job(run_block, operator, list(map(lazy.spec_of, arrays)), pooling)
    results = lazy.run_lazily(job, job.read_among(arrays), next(filter(lazy.is_lazy, arrays)))
    return results[0] if len(results) == 1 else tuple(results)
