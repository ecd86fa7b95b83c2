"""MatMul and Gather for a matrix that `onnx/panels.py` has packed."""

import math
from collections.abc import Callable

import strida as sd
from strida.core.dtypes import FLOAT32
from strida.onnx.operators.products import matmul
from strida.ops.attributes import NO_ATTRIBUTES, GatherKey
from strida.tensor.devices import CPU
from strida.tensor.dispatch import emit
from strida.tensor.symbolic import Symbolic
from strida.tensor.tensor import Tensor

HIGHEST_RANK = 4  # Of the kernel's left operand.


def matmul_with_panels(a: Tensor, panels: Tensor) -> Tensor:
    count, depth, nr = panels.shape
    if not (isinstance(a, Symbolic) and a.device is CPU and a.dtype == FLOAT32 and a.ndim):
        return matmul(a, sd.permute_dims(panels, (1, 0, 2)).reshape(depth, count * nr))
    rows = a if 2 <= a.ndim <= HIGHEST_RANK else a.reshape(math.prod(a.shape[:-1]), a.shape[-1])
    y: Tensor = emit("packed_matmul", [rows, panels], NO_ATTRIBUTES)
    return y if rows is a else y.reshape(*a.shape[:-1], count * nr)


def gather_from_panels(panels: Tensor, indices: Tensor) -> Tensor:
    """The table's rows are the matrix's columns."""
    count, _, nr = panels.shape
    columns = sd.take(sd.arange(count * nr, dtype=sd.int32), indices)  # This checks the range.
    rows: Tensor = emit("gather", [panels.mT, columns // nr, columns % nr], GatherKey((True, True)))
    return rows


READERS: dict[str, Callable[..., Tensor]] = {
    "Gather": gather_from_panels,
    "MatMul": matmul_with_panels,
}
